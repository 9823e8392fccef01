"""A writer that runs a chat model in this process."""

import json
from collections.abc import Callable, Sequence

from mechprobe.generation.filtering import respell_markers
from mechprobe.generation.requests import Reply, Request
from mechprobe.models.chat import ChatModel


class LocalModel:
    """Requests are answered in batches, and each batch is kept as it ends."""

    def __init__(
        self,
        name: str,
        *,
        concurrency: int = 8,
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self._model, self._concurrency = ChatModel(name, device, dtype), concurrency
        self.identity, self.server = json.dumps(["local", self._model.revision]), ""

    def write(self, requests: Sequence[Request], keep: Callable[[Request, Reply], None]) -> None:
        """Answer requests that share their temperature and their limit on tokens."""
        temperature, max_tokens = requests[0].temperature, requests[0].max_tokens
        writer = f"{self._model.name}@{self._model.revision}, local, temperature {temperature:g}"
        for start in range(0, len(requests), self._concurrency):
            batch = requests[start : start + self._concurrency]
            prompts, seeds = [r.prompt for r in batch], [r.seed for r in batch]
            replies = self._model.reply(prompts, seeds, temperature, max_tokens)
            for request, (text, finished) in zip(batch, replies, strict=True):
                text = respell_markers(text, self._model.special_tokens)
                keep(request, Reply(text, "finished" if finished else "cut off", writer))
