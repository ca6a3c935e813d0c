"""An episode as it travels between processes, at the size of its conversation and not of all its prompts."""

from msgspec import Struct
from msgspec.structs import replace

from lightning_rl.ids import Ids, IdsCodec, shared_prompt
from lightning_rl.records import Episode, Json


class _Prompt(Struct, array_like=True):
    """A call's messages and tools by their places among the distinct ones, and its ids. `IdsCodec` wrote the pairs."""

    messages: tuple[int, bytes]
    tools: list[int] | None
    ids: tuple[int, bytes]


class CompactEpisode(Struct):
    """Holds once whatever its calls share, as the store has read them."""

    bare: Episode  # its calls lack their prompts
    distinct: list[Json]
    prompts: list[_Prompt]

    @classmethod
    def of(cls, episode: Episode) -> "CompactEpisode":
        distinct = {id(each): each for call in episode.calls for each in (*call.messages, *(call.tools or []))}
        places, codec = {key: place for place, key in enumerate(distinct)}, IdsCodec()
        prompts = [
            _Prompt(
                codec.write(Ids.of([places[id(each)] for each in call.messages])),
                None if call.tools is None else [places[id(each)] for each in call.tools],
                codec.write(shared_prompt(call)),
            )
            for call in episode.calls
        ]
        bare = [replace(call, messages=[], tools=None, prompt_ids=[]) for call in episode.calls]
        return cls(replace(episode, calls=bare), list(distinct.values()), prompts)

    def episode(self) -> Episode:
        codec = IdsCodec()
        calls = [
            replace(
                call,
                messages=[self.distinct[place] for place in codec.read(*prompt.messages)],
                tools=None if prompt.tools is None else [self.distinct[place] for place in prompt.tools],
                prompt_ids=codec.read(*prompt.ids),
            )
            for call, prompt in zip(self.bare.calls, self.prompts, strict=True)
        ]
        return replace(self.bare, calls=calls)
