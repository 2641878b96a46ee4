"""Small recipes, and reading what they leave."""

import json

TINY = {
    "frames": 256,
    "env": {"id": "CartPole-v1", "num_envs": 4},
    "module": {"hidden": [8]},
    "collector": {"steps": 16},
    "learner": {"minibatch_size": 32},
}


def rows(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def untimed(directory):
    return [{k: v for k, v in row.items() if "second" not in k} for row in rows(directory)]
