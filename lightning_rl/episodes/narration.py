"""How episodes are told to the person watching."""

from lightning_rl.records import Episode
from lightning_rl.system.logs import BOLD, brief, figure, log
from lightning_rl.text import as_text, message_text

NO_CALLS = """The likely causes:
  - The agent does not read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and so it called a hosted provider, at your cost.
  - It caches replies on disk, and answered from that cache.
  - It failed, or finished, before it needed the model."""


def what_happened(episode: Episode) -> str:
    """Why an episode has no ordinary score, with the end of the agent's own error."""
    subject = "the agent " if episode.fault else ""
    ending = "\n".join(f"    {line[:300]}" for line in episode.stderr.strip().splitlines()[-15:])
    cause = subject + (episode.error or "the agent exited normally")
    return f"Task {brief(episode.task_id, 60)}, episode {episode.id}: {cause}\n{ending}".rstrip()


def show_episode(episode: Episode, title: str, most_calls: int | None = None) -> None:
    log.info(f"{title}, on task {brief(episode.task_id, 60)}:", extra=BOLD)
    for call in episode.calls[:most_calls]:
        reply = call.response or {}
        said = message_text(reply) + "".join(as_text(each["function"]) for each in reply.get("tool_calls", []))
        speaker = f", {call.agent}" if call.agent else ""
        log.info(f"  call {call.index}{speaker}: {brief(message_text(call.messages[-1]))}")
        cost = "replayed" if call.replay_of else f"{call.input_tokens} + {call.output_tokens} tokens"
        log.info(f"    -> {brief(call.error or said)}  ({cost})")
    if most_calls and len(episode.calls) > most_calls:
        log.info(f"  and {len(episode.calls) - most_calls} more calls")
    log.info(f"  answer: {brief(episode.answer or '')}\n  reward: {figure(episode.reward)}")
