"""Which generated cases run. `make fuzz` asks for more rounds, and for other seeds."""

import os

ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", "1"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))


def seeds(count):
    """`count` for each round. A single round is the short form, which has the first half of them."""
    return [f"{SEED}-{number}" for number in range(count * ROUNDS if ROUNDS > 1 else (count + 1) // 2)]
