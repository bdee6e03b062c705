"""PPO's critic, which lives in the policy's processes."""
