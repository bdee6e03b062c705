from typing import Any

from nemo_rl.config.schema.section import Section, only


class Fp8Config(Section):
    is_optional = True

    enabled: bool = False
    """Compute the layers' matrix products in block-scaled FP8, forward and backward. See docs/fp8.md."""
    fp8: Any = only("e4m3", "gradients are in e4m3 too, which their fine scales allow")
    fp8_recipe: Any = only("blockwise", "only blocks of 128 are implemented, as vLLM has them")
    fp8_param: Any = only(False, "the weights stay in `policy.precision`, and are quantised for each product")
