"""A real `nemo-rl serve` on loopback, and the real SDK as its client.

No test asks the SDK for a tokenizer, which is the one thing that it would fetch from elsewhere.
"""

import contextlib
import functools
import os
import re
import uuid

import httpx
import numpy as np
import psutil
import tinker
import torch
from safetensors.torch import load_file

from tests.support.models import VOCAB
from tests.support.processes import wait_until
from tests.support.recipes import NEMO_RL, TINY, environment, lora, on_checkpoint

os.environ["TINKER_TELEMETRY"] = "0"
KEYS = [f"tml-{letter * 24}" for letter in "abcd"]
ALPHA, CONTEXT = 12, 48


class Server:
    def __init__(self, base, folder, *arguments):
        """There is room for two adapters: one on the device, and one on the host."""
        self.base, self.folder, self._services, self.family = str(base), folder, [], []
        self._shared = functools.cache(self.new_service)
        (folder / "keys").write_text("\n".join(KEYS))
        command = [*NEMO_RL, "serve", "--config", TINY, "--api-keys", folder / "keys", "--port=0"]
        command += ["--device-adapters=1", "--host-adapters=1", *on_checkpoint(base)]
        command += [f"logger.log_dir={folder}/logs", f"checkpointing.checkpoint_dir={folder}/saved"]
        command += [*lora(dim=8, alpha=ALPHA, target_modules="[all-linear,lm_head]"), *arguments]
        with (output := folder / f"{uuid.uuid4().hex}.log").open("w") as file:
            self.process = psutil.Popen(command, stdout=file, stderr=file, env=environment())
        self.output = output.read_text

    def __enter__(self):
        try:
            wait_until(lambda: "Serving " in self.output(), self.process)
        except BaseException as error:
            self.__exit__()
            raise AssertionError(self.output()) from error
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.output())[0]
        self.family = self.process.children(recursive=True)
        return self

    def __exit__(self, *error):
        for service in self._services:
            if service._session_holder:  # the public `close` would keep calling a server that a test has killed
                service._session_holder.close()
        for own in (
            [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else self.family
        ):
            with contextlib.suppress(psutil.Error):
                own.kill()

    def new_service(self, key=KEYS[0]):
        self._services.append(tinker.ServiceClient(base_url=self.url, api_key=key))
        return self._services[-1]

    def service(self, key=KEYS[0]):
        """One for each key, as the SDK takes long to make one."""
        return self._shared(key)

    def rest(self, key=KEYS[0]):
        return tinker.RestClient(base_url=self.url, api_key=key)

    def trainer(self, rank=4, key=KEYS[0], **options):
        return self.service(key).create_lora_training_client(self.base, rank, **options).result()

    def post(self, route, key=KEYS[0], **options):
        return httpx.post(f"{self.url}/api/v1/{route}", headers={"X-API-Key": key}, trust_env=False, **options)

    def idle_files(self):
        return len(list(self.folder.glob("saved/tmp_server/*.idle")))

    def export(self, trainer, key=KEYS[0]):
        """A folder with its PEFT files, as a user would download them."""
        (folder := self.folder / uuid.uuid4().hex).mkdir()
        path = trainer.save_weights_external(folder.name).result().path
        for name, url in self.rest(key).get_external_weights_urls(path).result().urls.items():
            assert url.startswith(self.url)
            (folder / name).write_bytes(httpx.get(url, headers={"X-API-Key": key}, trust_env=False).content)
        return folder

    def factors(self, trainer, key=KEYS[0]):
        tensors = load_file(self.export(trainer, key) / "adapter_model.safetensors")
        return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def datum(tokens, **inputs):
    return tinker.Datum(tinker.ModelInput.from_ints(list(map(int, tokens))), inputs)


def examples(seed, count=3):
    """Of uneven lengths beyond index_topk, but for one of a single token. The targets are not the next tokens."""
    rng = np.random.default_rng(seed)
    return [
        datum(
            rng.integers(VOCAB, size=length),
            target_tokens=rng.integers(VOCAB, size=length),
            weights=rng.random(length, np.float32),
        )
        for length in [*rng.integers(10, 30, count - 1), 1]
    ]


def logprobs_of(model, own):
    logits = model(torch.tensor([own.model_input.to_ints()]), use_cache=False).logits[0]
    return logits.log_softmax(1).gather(1, own.loss_fn_inputs["target_tokens"].to_torch()[:, None])[:, 0]


def returned(future):
    return torch.cat([own["logprobs"].to_torch() for own in future.result().loss_fn_outputs])


def are_equal(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
