"""The HTTP endpoint at which an agent calls the policy: Chat Completions, Responses and Messages."""
