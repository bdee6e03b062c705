from pathlib import Path
from typing import Annotated

import typer

from nemo_rl.cli.options import ConfigOption, Overrides, online_section, planned_recipe
from nemo_rl.runtime.http import listening
from nemo_rl.server.keys import read_keys
from nemo_rl.server.recipe import check_recipe
from nemo_rl.tracking.phases import phase


def serve(
    config: ConfigOption,
    api_keys: Annotated[Path, typer.Option(help="A file with one key a line.")],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    device_adapters: Annotated[int, typer.Option(min=1, help="Adapters that stay on the policy's devices.")] = 2,
    host_adapters: Annotated[int, typer.Option(min=0, help="Adapters kept in host memory; the rest go to disk.")] = 8,
) -> None:
    """Keep one base model up, on which clients of the tinker SDK train their own LoRA adapters."""
    keys = read_keys(api_keys)
    online_section(config, overrides or (), "A server needs a GRPO recipe's policy.generation.")
    with planned_recipe(config, overrides or ()) as (settings, plan):
        check_recipe(settings)
        remedy = "Choose a free --port, and a --host that is this machine's."
        with listening(host, port, remedy) as listener:  # before the model loads, so that a port in use costs no time
            with phase("importing torch and Ray"):  # only once the input is sound
                from nemo_rl.server.launch import launch

            launch(settings, plan, keys, listener, device_adapters, host_adapters)
