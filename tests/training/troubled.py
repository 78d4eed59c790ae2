"""An env that misbehaves when a file tells it to, and writes down what it sees."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress

import gymnasium
import numpy as np


class Troubled(gymnasium.Env):
    """`once-W` and `always-W` in `post` hold an order for the first slot of worker W."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, env_config, post, width=2, pause_s=0.0, log_steps=False, api_key=None):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (width,))
        self.post, self.pause_s, self.log_steps, self.api_key = post, pause_s, log_steps, api_key
        self.worker, self.slot = env_config.worker_index, env_config.vector_index
        self.task, self.sticky = None, False

    def set_task(self, params):
        self.task = params["level"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episode = 0, uuid.uuid4().hex
        if seed is not None:
            self.write("seeds", seed=seed, home=os.environ.get("HOME"))
        return self.look(), {}

    def step(self, action):
        self.t += 1
        if self.pause_s:
            time.sleep(self.pause_s)
        if self.log_steps:
            self.write("steps", episode=self.episode)
        order = self.order()
        self.obey(order)
        reward = {"nan_reward": np.nan, "huge_reward": 1e30, "jackpot": 1e5}.get(order, float(action))
        return self.look() * (np.nan if order == "nan_observation" else 1), reward, self.t == 7, False, {}

    def close(self):
        if self.sticky:
            time.sleep(1000)

    def look(self):
        return self.np_random.normal(100, 10, self.observation_space.shape).astype(np.float32)

    def write(self, name, **fields):
        with open(f"{self.post}/{name}.jsonl", "a") as file:
            file.write(
                json.dumps({"pid": os.getpid(), "worker": self.worker, "task": self.task, **fields}) + "\n"
            )

    def order(self):
        for kind in ("once", "always"):
            path = f"{self.post}/{kind}-{self.worker}"
            with suppress(FileNotFoundError), open(path) as file:
                order = file.read()
                if self.slot == 0 or order == "slow":
                    if kind == "once":
                        os.unlink(path)
                    return order
        return None

    def obey(self, order):
        if order == "raise":
            raise ValueError(f"the simulator turned down {self.api_key}")
        if order == "exit":
            sys.exit(0)
        if order == "hang":
            time.sleep(1000)
        if order == "slow":
            time.sleep(0.5)
            self.write("slow")
        if order == "blurt":
            print(f"logging in with {self.api_key}", flush=True)
        if order in ("deadlock", "deadlock_with_gil"):
            mutex, libc = (
                ctypes.create_string_buffer(64),
                ctypes.CDLL if order == "deadlock" else ctypes.PyDLL,
            )
            for _ in range(2):
                libc(None).pthread_mutex_lock(mutex)
        if order == "spawn":
            self.write("children", child=subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
        if order == "cling":
            self.sticky = True
            threading.Thread(target=time.sleep, args=(1000,)).start()
