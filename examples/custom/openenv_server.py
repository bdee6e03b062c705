"""An OpenEnv server for the tiny model: it shows two letters in turn, and pays half for each that is repeated.

uv run --extra openenv examples/custom/openenv_server.py 8000
"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    text: str


class Shown(Observation):
    letter: str


class Repeat(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None):
        self.letters = random.Random(seed).choices("abcd", k=2)
        return Shown(letter=self.letters[0])

    def step(self, action):
        is_right = action.text == self.letters.pop(0)
        return Shown(letter="".join(self.letters), reward=is_right / 2, done=not self.letters)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Repeat, Say, Shown, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
