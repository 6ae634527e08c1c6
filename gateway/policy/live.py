"""The policy in force, and reloading it when its file changes."""

import asyncio
import contextlib
import functools
import gc
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gateway.policy.addresses import Address, is_loopback
from gateway.policy.compiled import Findings, Policy
from gateway.policy.loader import parse_policy, passthrough_policy, read_policy_file
from gateway.policy.problems import PolicyError, Problem, path_of
from gateway.policy.profiles import Api
from gateway.policy.schema import PolicySpec
from gateway.runtime.worker_memory import WorkerMemory
from gateway.settings import Settings

log = logging.getLogger(__name__)


HIDDEN = "(...)"

_QUOTED = re.compile(r"(?<!\w)'.*?'(?!\w)", re.DOTALL)
_SUGGESTION = re.compile(r"; (?:did you mean|choose from) (.*)", re.DOTALL)
_FILE_NAME = re.compile(r"^.+?(?= (?:cannot be read|has version|is not a router|is damaged))")
_WORD = re.compile(r"[^\s'\",:.?]+")

# The file is polled by content, because change notifications miss what deployments do: a swapped
# symlink, a bind mount, a network file system.
POLL_INTERVAL_S = 0.3


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would stall streams to walk a large parse tree."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class LivePolicy:
    """A request reads `current` once and keeps it, so a reload never touches one in flight."""

    def __init__(
        self, settings: Settings, fixed: Policy | None = None, memory: WorkerMemory | None = None
    ) -> None:
        self._memory = memory
        self._settings = settings
        self.path = None if fixed else settings.policy
        self._applied: bytes | str = b""
        self._found: dict[tuple[Address, ...], Findings] = {}
        self.problems: list[Problem] = []  # why the file is not the policy in force; redacted
        if self.path:
            # A worker that replaces another starts with what is in force: the file may be broken.
            in_force = memory.policy if memory else b""
            self._applied = in_force or read_policy_file(self.path, settings.max_policy_size)
            self.current = self._parse(self._applied, self.path)
            if memory and not in_force:
                memory.policy = self._applied
        else:
            self.current = self._check_exposure(fixed or self._passthrough(), "gateway")

    async def follow_file(self) -> None:
        previous = self._applied
        while self.path:
            await asyncio.sleep(POLL_INTERVAL_S)
            content = await asyncio.to_thread(self._read, self.path)
            # Wait for two equal reads: half of a file can be a valid policy without its rules.
            if content == previous != self._applied:
                await self._apply(content, self.path)
            previous = content

    def recognise(
        self, replicas: tuple[Address, ...], kind: str | None = None, lacked_api: Api | None = None
    ) -> None:
        """Add to what is known of the server at these addresses. A reload keeps that."""
        in_use = {backend.replicas for backend in self.current.backends.values()}
        known = self._found.get(replicas, Findings())
        lacked = known.lacked_apis | {lacked_api} if lacked_api else frozenset[Api]()
        found = self._found | {replicas: Findings(kind or known.kind, lacked)}
        self._found = {at: findings for at, findings in found.items() if at in in_use}
        self.current = self.current.with_findings(self._found)

    def log_warnings(self) -> None:
        for warning in self.current.warnings:
            log.warning("%s", redacted(warning))

    def _read(self, path: Path) -> bytes | str:
        """The file's content, or why it cannot be had."""
        try:
            return read_policy_file(path, self._settings.max_policy_size)
        except PolicyError as error:
            return error.problems[0].message

    async def _apply(self, content: bytes | str, path: Path) -> None:
        self._applied = content
        try:
            if isinstance(content, str):
                raise PolicyError([Problem(str(path), None, content)])
            with _collector_paused():
                policy = await asyncio.to_thread(self._parse, content, path)
            self._check_still_closed(policy, path)
            self.current = policy.with_findings(self._found)
        except Exception as error:  # whatever an edit does, the next one must still be noticed
            unexpected = Problem(str(path), None, f"cannot be loaded ({type(error).__name__})")
            found = error.problems if isinstance(error, PolicyError) else [unexpected]
            self.problems = await asyncio.to_thread(list, map(redacted, found))
            for problem in self.problems:
                log.error("%s", problem)
            log.error("The edit was not applied; policy %s stays in force.", self.current.hash)
        else:
            self.problems = []
            if self._memory and isinstance(content, bytes):
                self._memory.policy = content
            log.info("Reloaded %s; policy %s is in force.", path, self.current.hash)
            await asyncio.to_thread(self.log_warnings)

    def _check_still_closed(self, edited: Policy, path: Path) -> None:
        """Refuse an edit that removes all teams, as a file that is cut off before them would."""
        if edited.is_open and not (self.current.is_open or self._settings.allow_open):
            message = (
                "has no teams, so no route would need a key; "
                "to turn authentication off, restart the gateway or run it with --allow-open"
            )
            raise PolicyError([Problem(str(path), None, message)])

    def _parse(self, content: bytes, path: Path) -> Policy:
        return self._check_exposure(parse_policy(content, path, self._settings), str(path))

    def _passthrough(self) -> Policy:
        upstream, key = self._settings.upstream, self._settings.upstream_key
        if upstream is None:
            message = "give --policy FILE or --upstream URL, or try `gateway demo`"
            raise PolicyError([Problem("gateway", None, message)])
        return passthrough_policy(upstream, key)

    def _check_exposure(self, policy: Policy, file: str) -> Policy:
        """Refuse a policy with no teams if the gateway can be reached from other machines."""
        host = self._settings.host
        if policy.is_open and not (is_loopback(host) or self._settings.allow_open):
            message = (
                f"with no teams, anyone who can reach {host} could use your backends; "
                "add teams, listen on 127.0.0.1, or pass --allow-open"
            )
            raise PolicyError([Problem(file, None, message)])
        return policy


def redacted(problem: Problem) -> Problem:
    """A problem without any of the file's own text, for logs and routes.

    A typing slip can put a secret anywhere: in a team's name, or where a setting should be. So only
    the schema's own words are kept, and the line number says the rest.
    """
    text = problem.message.partition(": ")[2] if problem.location else problem.message
    text, ending = _FILE_NAME.sub(HIDDEN, text) if "router" in problem.location else text, ""
    if suggestion := _SUGGESTION.search(text):
        text, ending = (
            text[: suggestion.start()],
            suggestion[0] if _is_schema_text(suggestion[1]) else "",
        )
    if theirs := next(
        (found for found in _QUOTED.finditer(text) if not _is_schema_text(found[0])), None
    ):
        # Up to the last quote, since a name may hold one.
        text = text[: theirs.start()] + HIDDEN + text.rpartition("'")[2]
    path = path_of(
        tuple(k if type(k) is int or _is_schema_text(str(k)) else HIDDEN for k in problem.location)
    )
    return replace(problem, message=f"{path}: {text}{ending}" if path else text + ending)


def _is_schema_text(text: str) -> bool:
    return all(len(word) == 1 or word in _schema_words() for word in _WORD.findall(text))


@functools.cache
def _schema_words() -> frozenset[str]:
    """The schema's keys and keywords."""
    return frozenset(re.findall(r'"([a-z_.-]+)"', json.dumps(PolicySpec.model_json_schema())))
