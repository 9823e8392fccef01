"""A writer behind any OpenAI-compatible chat endpoint.

OpenAI's own settings in the environment go to OpenAI alone. Another server gets only the key that
the user names for it.
"""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from mechprobe.errors import MechprobeError
from mechprobe.generation.requests import Ending, Reply, Request

# By finish reason. Any other, such as vLLM's "abort", may have left half a passage.
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end_turn"), "finished"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "cut off"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refused"),
}
# A shorter key is a placeholder for a local server. Redacting it could damage passages.
_SHORTEST_KEY = 8
_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_URL = re.compile(r"https://([a-z0-9-]+\.)?api\.openai\.com(:443)?(/|$)", re.IGNORECASE)
# The client adds others from the environment, such as the organisation and the project.
_PLAIN_HEADER = re.compile(r"host|accept(-\w+)?|content-\w+|connection|user-agent|authorization")

_REFUSAL_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")
_QUOTA_CODES = re.compile(r"insufficient_\w+|billing\w*|\w*quota_(?:exceeded|error)|budget\w*")
_QUOTA = re.compile(r"quota|credit|balance|billing|budget")
_LIMIT = re.compile(r"max_\w*tokens|context.(?:length|window|size)|token limit|many tokens")
_OVER = re.compile(r"too (?:large|long)|exceed|at most|less than|maximum")


@dataclass(frozen=True)
class ServerError:
    """An error's status, with the codes and the message of its body."""

    status: int
    codes: tuple[str, ...]
    message: str

    @classmethod
    def read(cls, status: int, body: Any) -> "ServerError":
        """Some servers send an error under the status 200, and may put the true one in the body."""
        error = body.get("error") or body if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        codes = tuple(str(fields[key]).lower() for key in ("code", "type") if fields.get(key))
        if status == 200:
            status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), 200)
        return cls(status, codes, str(fields.get("message") or error or ""))

    @property
    def is_refusal(self) -> bool:
        return any(code in _REFUSAL_CODES for code in self.codes)

    @property
    def is_quota(self) -> bool:
        """A rate limit's message may speak of quotas too, so under 429 only a code counts."""
        said = self.status != 429 and self.status < 500 and self._says(_QUOTA)
        return self.status == 402 or said or any(map(_QUOTA_CODES.fullmatch, self.codes))

    @property
    def is_cut_off(self) -> bool:
        """How OpenAI says that a reasoning model used up its tokens."""
        return self._says(re.compile(r"could not finish the message|higher max_\w*tokens"))

    @property
    def wants_newer_field(self) -> bool:
        """Every server knows `max_tokens`, except for OpenAI's with its newer models."""
        return "max_completion_tokens" in self.message and not self._says(_OVER)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may be answered later."""
        if self.is_quota or self.is_refusal:
            return False
        unexplained = self.status == 200 and not self._says(_LIMIT)
        return unexplained or self.status in (408, 409, 429) or self.status >= 500

    def remedy(self) -> str:
        if self.is_quota:
            return "The account's quota or credit is used up. Add to it, or give another key."
        if self.status == 429:
            return "Wait, lower --concurrency or raise --retries, or check the account's limits."
        if self._says(_LIMIT):
            return "The prompt and --max-tokens exceed what the model allows. Lower --max-tokens."
        if self.is_transient:
            return "The fault is the server's. Wait, lower --concurrency or raise --retries."
        if self._says(re.compile(r"\bmodel_not_found|\bmodel\b.*\bnot (?:found|exist)|such model")):
            return "Check --model: it must be the server's name for one."
        if self.status in (400, 422):
            return "It objects to the request. Check --model, --temperature and --extra-body."
        return "Check --model, and --base-url: most end in /v1."

    def _says(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(" ".join((*self.codes, self.message.lower()))))


class Endpoint:
    """Concurrent requests. The client backs off on 429, 5xx and lost connections."""

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        key_variable: str | None = None,
        concurrency: int = 8,
        retries: int = 8,
        timeout: float = 300,
        extra_body: str = "{}",
    ) -> None:
        self._host, self._at_openai = _host(base_url), bool(_OPENAI_URL.match(base_url))
        self._key = _key(key_variable, self._at_openai)
        self._model, self._concurrency, self._extra = model, concurrency, _object(extra_body)
        self._limit_field, self._reached = "max_tokens", False
        self.identity = json.dumps(["endpoint", model, self._extra], sort_keys=True)
        # A gateway's path may hold an account's number, so the address is stored as a hash.
        address = hashlib.sha256(base_url.rstrip("/").encode()).hexdigest()[:16]
        self.server = f"{urlsplit(base_url).hostname}#{address}"
        try:
            import openai
        except ImportError as error:
            raise MechprobeError(
                "--base-url needs the openai client. Install mechprobe with its `openai` extra."
            ) from error
        self._openai = openai
        key = self._key or "none"
        hooks: dict[str, Any] = {"request": [_withhold], "response": [_mark_for_retry]}
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=key,
            default_headers={"Authorization": f"Bearer {key}"},  # Or the environment's would win.
            max_retries=retries,
            timeout=timeout,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )

    def write(self, requests: Sequence[Request], keep: Callable[[Request, Reply], None]) -> None:
        """After a failure or an interruption, what is under way is still awaited and kept."""
        self._reach()
        stop = threading.Event()

        def work(request: Request) -> None:
            try:
                if not stop.is_set():
                    keep(request, self._ask(request))
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                for done in as_completed([pool.submit(work, request) for request in requests]):
                    done.result()
            except KeyboardInterrupt:
                stop.set()
                logging.getLogger(__name__).warning("Waiting for the replies that are under way...")
                raise

    def _reach(self) -> None:
        """Fail at once on a wrong address, rather than after backing off. Any answer will do."""
        if self._reached:
            return
        try:
            self._client.with_options(max_retries=0, timeout=10).get("models", cast_to=bytes)
        except (self._openai.APIStatusError, self._openai.APITimeoutError):
            pass
        except self._openai.APIConnectionError as error:
            raise self._unreached(error) from None
        self._reached = True

    def _ask(self, request: Request) -> Reply:
        limit_field, writer = self._limit_field, self._without_key(self._model)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._model,
                messages=[{"role": "user", "content": request.prompt}],
                temperature=request.temperature,
                extra_body={limit_field: request.max_tokens} | self._extra,
            ).http_response
        except self._openai.APIStatusError as error:
            response = error.response
            response.status_code = response.extensions.get("sent_status", response.status_code)
        except self._openai.APIError as error:
            raise self._unreached(error) from None  # The cause may quote the key.
        if (failure := _error_in(response)) is None:
            return self._reply(response.text, request)
        if failure.is_refusal or failure.is_cut_off:
            return Reply("", "refused" if failure.is_refusal else "cut off", writer)
        if failure.wants_newer_field and limit_field == "max_tokens":
            self._limit_field = "max_completion_tokens"
            return self._ask(request)
        raise self._rejected(failure)

    def _reply(self, content: str, request: Request) -> Reply:
        try:
            body = json.loads(content)
            choice = (body["choices"] or [{"message": {}, "finish_reason": "stop"}])[0]
            text, refusal = choice["message"].get("content"), choice["message"].get("refusal")
            if isinstance(text, list):  # Other parts hold reasoning.
                parts = [p for p in text if p.get("type", "text") in ("text", "output_text")]
                text = "".join(part.get("text", "") for part in parts)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise MechprobeError(
                f"{self._host} answered with something that is not a chat completion: "
                f"{self._without_key(content)[:120]!r}. Check --base-url: most end in /v1."
            ) from None
        reason = str(choice.get("finish_reason") or "no finish reason")
        ending = "refused" if refusal else _ENDINGS.get(reason.lower())
        writer = f"{body.get('model') or self._model}, temperature {request.temperature:g}"
        return Reply(
            self._without_key(str(text or refusal or "")),
            ending or "cut off",
            self._without_key(writer),
            "" if ending else self._without_key(reason)[:40],
        )

    def _unreached(self, error: Exception) -> MechprobeError:
        if isinstance(error, self._openai.APITimeoutError):
            return _stop(f"{self._host} took too long. Raise --timeout, or lower --concurrency.")
        return _stop(f"Can't reach {self._host}. Check --base-url, and that the server is running.")

    def _rejected(self, failure: ServerError) -> MechprobeError:
        status = failure.status
        if status not in (401, 403):
            said = f"{'an error' if status == 200 else status}: "
            said += repr(self._without_key(failure.message)[:200])
            return _stop(f"{self._host} answered {said}. {failure.remedy()}")
        # Servers quote a part of the key here.
        remedy = (
            f"Set {_OPENAI_KEY}, or the variable that --key-variable names."
            if self._at_openai
            else "Put this server's key in an environment variable, and name that with "
            f"--key-variable. Unless it is named, {_OPENAI_KEY} goes to OpenAI alone."
        )
        return _stop(
            f"{self._host} refused {'the' if self._key else 'a request with no'} key ({status}). "
            f"{failure.remedy() if failure.is_quota else remedy}"
        )

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_KEY else text


def _stop(cause: str) -> MechprobeError:
    return MechprobeError(f"{cause} Replies so far are kept, and the next run goes on.")


def _error_in(response: Any) -> ServerError | None:
    """The error in a response, whatever its status."""
    try:
        body = json.loads(response.read())
    except ValueError:
        body = response.text
    in_body = isinstance(body, dict) and (body.get("error") or body.get("object") == "error")
    is_error = response.status_code >= 400 or (in_body and not body.get("choices"))
    return ServerError.read(response.status_code, body) if is_error else None


def _withhold(request: Any) -> None:
    """Keep OpenAI's headers from any other host, also after a redirect."""
    if not _OPENAI_URL.match(str(request.url)):
        for name in [name for name in request.headers if not _PLAIN_HEADER.fullmatch(name)]:
            if not name.startswith("x-stainless-"):  # The client reads these back.
                del request.headers[name]


def _mark_for_retry(response: Any) -> None:
    """Make the client retry by the error's body: not on a spent quota, but on a 200's error."""
    if failure := _error_in(response):
        if not failure.is_transient:
            response.headers["x-should-retry"] = "false"
        elif response.is_success:
            response.extensions["sent_status"], response.status_code = response.status_code, 503


def _host(base_url: str) -> str:
    """The part of the address that is safe to show and to store."""
    try:
        parts = urlsplit(base_url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not base_url.isprintable() or " " in base_url:
        raise MechprobeError("--base-url is not an address such as http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise MechprobeError(
            "--base-url can't hold a password or a query. Put the key in an environment variable, "
            "and name that with --key-variable."
        )
    return parts.netloc


def _key(variable: str | None, at_openai: bool) -> str:
    if variable is None and not at_openai:
        return ""
    key = os.environ.get(_OPENAI_KEY if variable is None else variable, "").strip()
    # Neither message quotes the variable's name, in case that was the key itself.
    if not key and variable is not None:
        raise MechprobeError(
            "--key-variable names no environment variable that is set. "
            "Export the key, and give the variable's name."
        )
    if not (key.isascii() and key.isprintable()):
        raise MechprobeError("The key has a character that no key can have. Copy it again.")
    return key


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise MechprobeError("--extra-body is not a JSON object such as '{\"top_p\": 0.9}'.")
    if taken := sorted({"model", "messages", "temperature", "stream", "n"}.intersection(value)):
        raise MechprobeError(f'--extra-body can\'t set "{taken[0]}". Leave that field out.')
    return value
