"""What a version adds to prompts, for people: as text to paste, and as the change from the version before."""

from collections import defaultdict
from collections.abc import Iterator
from difflib import ndiff

from lightning_rl.records import Additions, Json, PolicyVersion
from lightning_rl.store import Store, examples
from lightning_rl.store.examples import Example
from lightning_rl.text import message_text

SHOWN_EXAMPLES = 20


def as_text(store: Store, version: PolicyVersion, only_agent: str | None, scope: str | None) -> Iterator[str]:
    """Paragraphs, of what calls in that scope can get. With one agent there is no heading, so all can be pasted."""
    additions, by_agent = version.prompt or Additions(), defaultdict[str, list[Example]](list)
    for example in examples.of_version(store, version.number):
        if example.scope in (None, scope or ""):
            by_agent[example.agent].append(example)
    agents = sorted(agent for agent in {*by_agent, *additions.instructed_agents} if only_agent in (None, agent))
    for agent in agents:
        if len(agents) > 1:
            yield f"# For the agent {agent or 'without a name'}"
        if instructions := additions.instructions_for(agent):
            yield instructions
        for number, example in enumerate(by_agent[agent], 1):
            yield "\n".join([f"Example {number}:", *(line for turn in example.turns for line in _lines(turn))])


def _lines(turn: Json) -> Iterator[str]:
    if text := message_text(turn):
        yield f"{turn['role'].capitalize()}: {text}"
    for call in turn.get("tool_calls", []):
        yield f"Assistant calls {call['function']['name']} with {call['function']['arguments']}"


def history(store: Store) -> list[Json]:
    """A row for each version that changed the prompt."""
    versions, counts = store.state.versions.read(), examples.counts(store)
    return [
        {
            "version": each.number,
            "parent": each.ancestor,
            "new_examples": counts.get(each.number, 0),
            "has_new_instructions": each.prompt.instructions
            != (versions[each.ancestor].prompt or Additions()).instructions,
        }
        for each in versions
        if each.prompt and each.prompt != versions[each.ancestor].prompt
    ]


def change(store: Store, number: int) -> Json:
    """A version's instructions line by line against its parent's, and the first of the examples that it added."""
    versions = store.state.versions.read()
    added = [
        {"episode_id": each.episode_id, "agent": each.agent, "scope": each.scope}
        | {"text": "\n".join(line for turn in each.turns for line in _lines(turn))}
        for each in examples.added_by(store, number, SHOWN_EXAMPLES)
    ]
    return {
        "instructions": _instruction_lines(versions[versions[number].ancestor], versions[number]),
        "examples": added,
    }


def _instruction_lines(before: PolicyVersion, after: PolicyVersion) -> dict[str, list[str]]:
    """By agent. Each begins with a plus, a minus or a space, and another space."""
    old, new = before.prompt or Additions(), after.prompt or Additions()
    compared = {
        agent: ndiff(old.instructions_for(agent).splitlines(), new.instructions_for(agent).splitlines())
        for agent in sorted(old.instructed_agents | new.instructed_agents)
    }
    return {agent: [line for line in lines if not line.startswith("?")] for agent, lines in compared.items()}
