"""A LangGraph agent that writes SQL, runs it, and rewrites it after an error. It prints its final query."""

import sqlite3
import sys
from typing import TypedDict

from database import SCHEMA, run_query
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph

MAX_TRIES = 2
PROMPT = [
    ("system", f"You are a SQL writer. Reply with one SQLite query and nothing else.\n{SCHEMA}"),
    ("user", "What is Omar's salary?"),
    ("assistant", "SELECT salary FROM employees WHERE name = 'Omar';"),
    ("user", "How many employees are there?"),
    ("assistant", "SELECT COUNT(*) FROM employees;"),
]

llm = ChatOpenAI(model="gpt-4o-mini", max_tokens=24, stop=[";"])


class State(TypedDict):
    messages: list
    query: str
    error: str | None
    tries: int


def write(state: State):
    query = llm.invoke(state["messages"]).text.strip() + ";"
    return {"query": query, "messages": [*state["messages"], ("assistant", query)], "tries": state["tries"] + 1}


def execute(state: State):
    try:
        run_query(state["query"])
    except sqlite3.Error as error:
        return {"error": str(error), "messages": [*state["messages"], ("user", f"Error: {error}. Fix the query.")]}
    return {"error": None}


builder = StateGraph(State)
builder.add_node(write)
builder.add_node(execute)
builder.add_edge(START, "write")
builder.add_edge("write", "execute")
builder.add_conditional_edges(
    "execute", lambda state: "write" if state["error"] and state["tries"] < MAX_TRIES else END
)
graph = builder.compile()

if __name__ == "__main__":
    result = graph.invoke({"messages": [*PROMPT, ("user", sys.argv[1])], "tries": 0})
    print(" ".join(result["query"].split()))
