"""A local chat model that writes text. It is never hooked, so any causal architecture will do."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import GenerationConfig

from mechprobe.errors import MechprobeError, within_memory
from mechprobe.models.devices import dtype_name, pick_device, pick_dtype
from mechprobe.models.fused import chosen_kernels
from mechprobe.models.loading.pretrained import open_pretrained
from mechprobe.models.loading.tokenizer import apply_chat_template
from mechprobe.storage.files import without_folders


class ChatModel:
    """A hub id or a folder. The weights are read when the first reply is asked for."""

    def __init__(self, name: str, device: str | None = None, dtype: str | None = None) -> None:
        self.name, self._device = without_folders(name), pick_device(device)
        self._files = open_pretrained(name)
        self.revision = self._files.revision
        self._dtype = pick_dtype(dtype, self._device, self._files.count_parameters())
        self._tokenizer = self._files.tokenizer()
        if not self._tokenizer.chat_template:
            raise MechprobeError(
                f"{name} has no chat template, so it can't be asked to write. "
                "Give a chat or instruct model."
            )
        self._stops = self._files.stop_ids(self._tokenizer)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._tokenizer.padding_side = "left"

    @cached_property
    def special_tokens(self) -> list[str]:
        """The markup that a reply may hold, such as that around a model's reasoning."""
        added = self._tokenizer.added_tokens_decoder.values()
        unknown = self._tokenizer.unk_token
        return [token.content for token in added if token.special and token.content != unknown]

    @cached_property
    def _model(self) -> Any:
        model = self._files.load(self._dtype)
        # A checkpoint's own top-p and penalties would change what the temperature means.
        model.generation_config = GenerationConfig(
            eos_token_id=sorted(self._stops), pad_token_id=self._tokenizer.pad_token_id
        )
        halve = "Give --dtype bfloat16, or a" if self._dtype.itemsize > 2 else "Give a"
        with within_memory(
            f"hold the weights of {self.name} as {dtype_name(model.dtype)} on {self._device}",
            f"{halve} --device with more memory, or serve the model over several GPUs and give "
            "--base-url",
        ):
            return model.to(self._device)

    def reply(
        self, prompts: Sequence[str], seeds: Sequence[int], temperature: float, max_tokens: int
    ) -> list[tuple[str, bool]]:
        """Each prompt's reply with its markup, and whether it came to its own end.

        One seed gives one reply.
        """
        inputs = apply_chat_template(
            self._tokenizer,
            [[{"role": "user", "content": prompt}] for prompt in prompts],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            return_dict=True,
        ).to(self._device)
        width = inputs["input_ids"].shape[1]
        context = getattr(self._files.config.get_text_config(), "max_position_embeddings", None)
        if context and width + max_tokens > context:
            raise MechprobeError(
                f"A prompt of {width} tokens and a reply of {max_tokens} exceed the {context} "
                f"that {self.name} can read. Lower --max-tokens."
            )
        model, lower = self._model, "--concurrency" if len(prompts) > 1 else "--max-tokens"
        with (
            chosen_kernels(),
            within_memory(
                f"write a batch of {len(prompts)} beside the weights on {self._device}",
                f"Lower {lower}, or use a smaller --dtype",
            ),
        ):
            outputs = model.generate(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                max_new_tokens=max_tokens,
                logits_processor=[_Sampler(seeds, temperature)] if temperature else [],
            )
        replies = []
        for ids in outputs[:, width:].tolist():
            end = next((i for i, token in enumerate(ids) if token in self._stops), None)
            replies.append((self._tokenizer.decode(ids[:end]), end is not None))
        return replies


class _Sampler:
    """Sampling with a generator per row, so that no reply depends on the rest of its batch.

    The largest of `logit / temperature + Gumbel noise` is a draw from the softmax, so greedy
    decoding of these scores samples.
    """

    def __init__(self, seeds: Sequence[int], temperature: float) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(
        self, input_ids: Int[Tensor, "batch token"], scores: Float[Tensor, "batch vocab"]
    ) -> Float[Tensor, "batch vocab"]:
        draws = [torch.rand(scores.shape[1], generator=g) for g in self._generators]
        gumbel = -(-torch.stack(draws).log()).log()
        return scores / self._temperature + gumbel.to(scores.device)
