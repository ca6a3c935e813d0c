"""How episodes are told to the person watching."""

from lightning_rl.records import Call, Episode, Skip
from lightning_rl.system.logs import BOLD, brief, figure, log, once
from lightning_rl.text import as_text, message_text

NO_CALLS = """The likely causes:
  - The agent does not read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and so it called a hosted provider, at your cost.
  - It caches replies on disk, and answered from that cache.
  - It failed, or finished, before it needed the model."""


def what_happened(episode: Episode) -> str:
    """Why an episode has no ordinary score, with the end of the agent's own error."""
    subject = "the agent " if episode.fault and not episode.has_hung_reward else ""
    ending = "\n".join(f"    {line[:300]}" for line in episode.stderr.strip().splitlines()[-15:])
    cause = subject + (episode.error or "the agent exited normally")
    return f"Task {brief(episode.task_id, 60)}, episode {episode.id}: {cause}\n{ending}".rstrip()


class CallerReport:
    """Says once what a run does with calls that it cannot take as they come. The agent may never show it."""

    MOST_CALLERS = 10

    def __init__(self) -> None:
        self._told: set[str | None] = set()

    def report(self, episode: Episode) -> None:
        names = {call.agent for call in episode.calls if call.skipped != Skip.REFUSED}
        for call in episode.calls:
            if call.skipped == Skip.REFUSED and not episode.error:
                log.warning(f"In episode {episode.id} a request was refused: {call.error}", extra=once("refused"))
            if left_out := call.sampling.get("tools_left_out"):
                message = f"The model is not offered {', '.join(left_out)}, which only a hosted service could run."
                log.warning(message, extra=once(message))
            if len(names) < 2 and call.skipped != Skip.FROZEN:
                continue
            if call.agent not in self._told and len(self._told) < self.MOST_CALLERS and (line := _about_caller(call)):
                self._told.add(call.agent)
                log.info(line)


def _about_caller(call: Call) -> str | None:
    is_named = call.agent and not call.agent.startswith("prompt-")
    opening = "" if is_named else f", whose prompt begins {brief(message_text(call.messages[0]), 60)!r},"
    caller = f"The caller {call.agent or 'without a name'}{opening}"
    match call.skipped:
        case Skip.FROZEN:
            return f"{caller} is not in --train-agents, so it is frozen."
        case Skip.IGNORED:
            return f"{caller} is in --ignore-agents, so it is answered and not trained."
        case Skip.SIDE_CALL:
            return f"{caller} makes side calls, which are answered and not trained."
        case None if not is_named:
            advice = "name it in --ignore-agents" if call.agent else "name the others in --train-agents"
            return f"{caller} is not one that we recognise. It is taken to be the policy; if it is not, {advice}."
    return None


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
    for reward in (reward for reward in episode.rewards if reward.reason):
        log.info(f"    {brief(reward.reason or '')}")
