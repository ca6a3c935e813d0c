"""A LangGraph agent that answers a question on US geography with SQL, and retries after an error. Prints its query."""

import sqlite3
import sys
from typing import TypedDict

from database import first_messages, run_query
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph

MAX_TRIES = 2

llm = ChatOpenAI(model="gpt-4o-mini", max_tokens=64, stop=[";"])  # 97% of the training queries are shorter


class State(TypedDict):
    messages: list
    query: str
    error: str | None
    tries: int


def write(state: State):
    query = llm.invoke(state["messages"]).text.strip()
    return {"query": query, "messages": [*state["messages"], ("assistant", query)], "tries": state["tries"] + 1}


def execute(state: State):
    try:
        run_query(state["query"])
    except sqlite3.Error as error:
        return {"error": str(error), "messages": [*state["messages"], ("user", f"Error: {error}. Fix the query.")]}
    return {"error": None}


builder = StateGraph(State)
builder.add_sequence([write, execute])
builder.add_edge(START, "write")
builder.add_conditional_edges(
    "execute", lambda state: "write" if state["error"] and state["tries"] < MAX_TRIES else END
)
graph = builder.compile()

if __name__ == "__main__":
    result = graph.invoke({"messages": first_messages(sys.argv[1]), "tries": 0})
    print(" ".join(result["query"].split()))
