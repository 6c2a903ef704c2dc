"""The commands that an engine process has received, and has not yet executed."""

from collections import deque

from crosswind.llm.commands import AbortRequests, AddRequests, Command


class CommandQueue:
    """Keeps the commands' order, but leaves out a request whose abort is already in the queue.

    Steps run between groups of commands. Without this, they would compute prompts that nobody waits for, while the
    abort and other clients' requests stayed in the queue.
    """

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._aborted: set[int] = set()

    def __len__(self) -> int:
        return len(self._commands)

    def push(self, command: Command) -> None:
        self._commands.append(command)
        if isinstance(command, AbortRequests):
            self._aborted.update(command.request_ids)

    def pop(self) -> Command:
        command = self._commands.popleft()
        if isinstance(command, AbortRequests):
            self._aborted.difference_update(command.request_ids)
        elif isinstance(command, AddRequests) and self._aborted:
            return AddRequests([request for request in command.requests if request.request_id not in self._aborted])
        return command
