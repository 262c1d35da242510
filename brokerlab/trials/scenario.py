"""A scenario: a question, and the stories that answer it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from brokerlab.lanes.catalogue import Promises
from brokerlab.lanes.topic import check_name
from brokerlab.trials.expectation import Expect
from brokerlab.trials.params import Params
from brokerlab.trials.stage import Stage

Outlook = Expect | Callable[[Promises], Expect]
"""What should have happened: on every lane, or as a function of what the lane promises."""
Story = Callable[[Stage], Outlook]


@dataclass(frozen=True)
class Variant:
    scenario: "Scenario" = field(repr=False, compare=False)
    name: str
    setting: str
    story: Story
    params: Params
    quick: bool

    @property
    def title(self) -> str:
        return f"{self.scenario.name}:{self.name}"


@dataclass
class Scenario:
    name: str
    question: str
    variants: dict[str, Variant] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_name(self.name, "scenario", 40)

    def variant(self, name: str, setting: str, *, quick: bool = False, **params: Any) -> Callable[[Story], Story]:
        """Add a story. `quick` puts it in a plain `compare`, and `params` are fields of Params."""

        def add(story: Story) -> Story:
            self.variants[name] = Variant(
                self, check_name(name, "variant", 40), setting, story, Params(**params), quick
            )
            return story

        return add
