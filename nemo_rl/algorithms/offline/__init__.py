"""SFT, DPO and reward models: one loop, and an objective for each."""
