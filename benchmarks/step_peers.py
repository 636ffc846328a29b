"""An MLM step with AdamW in Transformers. As a program, it prints the minimum step time.

python -m benchmarks.step_peers bigbird|longformer|dense|flax LAYERS WIDTH LENGTH

`flax` needs Transformers 4.57, the last release that has it.
"""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers

_VOCAB_SIZE, _MASK_RATE = 32768, 0.15


def _make_config_kwargs(layer_count: int, width: int, length: int) -> dict[str, Any]:
    return {
        "vocab_size": _VOCAB_SIZE,
        "num_hidden_layers": layer_count,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "max_position_embeddings": length + 2,
        "attention_probs_dropout_prob": 0.0,
    }


def _make_batch(batch_size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(100, _VOCAB_SIZE, (batch_size, length)), rng.random(
        (batch_size, length)
    ) < _MASK_RATE


def create_torch_step(
    name: str,
    layer_count: int,
    width: int,
    length: int,
    batch_size: int = 1,
    use_bfloat16: bool = False,
) -> Callable[[], object]:
    import torch

    family = {"bigbird": "BigBird", "longformer": "Longformer", "dense": "Bert"}[name]
    config = getattr(transformers, f"{family}Config")(
        **_make_config_kwargs(layer_count, width, length)
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # BigBird fails under autocast, so its weights are bfloat16 too.
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    model = getattr(transformers, f"{family}ForMaskedLM")(config).to(device, dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ids, is_target = (torch.from_numpy(x).to(device) for x in _make_batch(batch_size, length))

    def run_step() -> None:
        loss = model(input_ids=ids, labels=torch.where(is_target, ids, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_flax_step(layer_count: int, width: int, length: int) -> Callable[[], object]:
    import jax
    import optax

    config = transformers.BigBirdConfig(**_make_config_kwargs(layer_count, width, length))
    model = transformers.FlaxBigBirdForMaskedLM(config)
    optimizer, (ids, is_target) = optax.adamw(1e-4), _make_batch(1, length)
    state = model.params, optimizer.init(model.params)

    def compute_loss(params: Any, ids: Any) -> Any:
        key = jax.random.PRNGKey(0)
        logits = model(ids, params=params, dropout_rng=key, indices_rng=key, train=True).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean(where=is_target)

    def update_state(state: Any, ids: Any) -> Any:
        updates, moments = optimizer.update(
            jax.grad(compute_loss)(state[0], ids), state[1], state[0]
        )
        return optax.apply_updates(state[0], updates), moments

    compiled = jax.jit(update_state, donate_argnums=0)

    def run_step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, ids))

    return run_step


if __name__ == "__main__":
    name, (layer_count, width, length) = sys.argv[1], map(int, sys.argv[2:])
    job = (
        create_flax_step(layer_count, width, length)
        if name == "flax"
        else create_torch_step(name, layer_count, width, length)
    )
    print(min(timeit.repeat(job, number=1, repeat=2)))
