"""1 if the agent's command exits with 0."""

from lightning_rl import Episode, hookimpl

SCORES_CRASHES = True


@hookimpl(specname="reward")
def exit_code(episode: Episode) -> float:
    return float(episode.exit_code == 0)
