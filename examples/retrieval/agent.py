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


def ask(agent, example, reply, request):
    turns = [("user", example), ("assistant", reply), ("user", request)]
    return Runner.run_sync(agent, [{"role": role, "content": text} for role, text in turns]).final_output


def answer(question):
    query = ask(writer, "Where does Tom Hill study?", "Tom Hill study", question)
    example = "Passage: Tom Hill studies history at Yale.\nQuestion: Where does Tom Hill study?"
    return ask(answerer, example, "Yale", f"Passage: {search(query)}\nQuestion: {question}")


if __name__ == "__main__":
    print(" ".join(answer(sys.argv[1]).split()))
