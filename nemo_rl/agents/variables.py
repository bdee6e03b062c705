"""An agent's environment variables, which lead every SDK to the endpoint and none to a provider."""

import os
from urllib.parse import urlsplit

NO_KEY = "use-endpoint.api_key"  # a value, unlike none, also keeps a .env file from setting the real one
_SETTINGS = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "CLAUDE_CODE_USE_", "CLAUDE_CODE_OAUTH_", "LITELLM_PROXY_")
_OTHER_PROVIDERS = """
    AZURE CEREBRAS CO CODEX COHERE DASHSCOPE DEEPSEEK FIREWORKS GEMINI GOOGLE GROQ MISTRAL MOONSHOT NVIDIA OPENROUTER
    PYDANTIC_AI_GATEWAY TOGETHER XAI ZAI
"""


def agent_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    keys = {f"{provider}_API_KEY" for provider in _OTHER_PROVIDERS.split()}
    variables = {name: value for name, value in os.environ.items() if not (name.startswith(_SETTINGS) or name in keys)}
    for provider in ("OPENAI", "ANTHROPIC"):
        variables |= {f"{provider}_BASE_URL": base_url, f"{provider}_API_KEY": api_key, f"{provider}_MODEL": model}
    variables["OPENAI_API_BASE"] = base_url  # as LiteLLM and LangChain call it
    hosts = [*(os.getenv("no_proxy") or os.getenv("NO_PROXY") or "").split(","), urlsplit(base_url).hostname]
    unproxied = "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, hosts)))
    return variables | dict.fromkeys(["NO_PROXY", "no_proxy"], unproxied)
