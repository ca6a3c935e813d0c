"""Two agents on the OpenAI Agents SDK: one writes a search query, and the other answers from the passage found."""

import sys

from corpus import search

from agents import Agent, ModelSettings, Runner

writer = Agent(
    name="query_writer",
    model="gpt-4o-mini",
    instructions="Write a short search query that finds the answer to the question.",
    model_settings=ModelSettings(max_tokens=24),
)
answerer = Agent(
    name="answerer",
    model="gpt-4o-mini",
    instructions="Answer the question from the passage, in as few words as you can.",
    model_settings=ModelSettings(max_tokens=24),
)


def answer(question):
    example = [
        {"role": "user", "content": "Where does Tom Hill study?"},
        {"role": "assistant", "content": "Tom Hill study"},
    ]
    query = Runner.run_sync(writer, [*example, {"role": "user", "content": question}]).final_output
    return Runner.run_sync(answerer, f"Passage: {search(query)}\nQuestion: {question}").final_output


if __name__ == "__main__":
    print(" ".join(answer(sys.argv[1]).split()))
