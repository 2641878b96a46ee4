"""Games for the env "tensor-team", which follow PettingZoo's step for step."""
