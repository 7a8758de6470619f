"""What a launch has been through. Each machine of an elastic job keeps a copy, so that any can take over."""

from dataclasses import dataclass
from typing import Any

from dtf.launch.restarts import Restarts


@dataclass
class Past:
    restarts: Restarts
    #: When the job first formed, in seconds since 1970, which also names the launch. 0 until then.
    launched_at: float = 0.0
    job_id: str | None = None
    run_dir: str | None = None
    attempt: int = 0
    #: How many of its machines should come if the job gathers again.
    survivors: int = 0
    #: The first machine, until it has said why the job gathers again.
    first: str | None = None

    def tell(self, now: float) -> dict[str, Any]:
        return {**vars(self), "restarts": self.restarts.tell(now)}

    def learn(self, told: dict[str, Any], now: float) -> None:
        vars(self).update({**told, "restarts": self.restarts})
        self.restarts.learn(told["restarts"], now)

    def is_behind(self, told: dict[str, Any]) -> bool:
        return (self.launched_at, self.attempt) < (told["launched_at"], told["attempt"])
