"""The time model: how long each phase of a step takes. docs/step-time.md says what it rests on."""
