"""Which generated cases run. `make fuzz` asks for more rounds, and for other seeds."""

import os

ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", "1"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))


def seeds(count):
    return [f"{SEED}-{number}" for number in range(count * ROUNDS)]
