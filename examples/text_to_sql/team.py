"""The same job as a LangGraph team: a writer, a checker, and a rewriter for queries that fail or are rejected."""

import sqlite3
import sys
from typing import TypedDict

from agent import PROMPT, llm
from database import SCHEMA, run_query
from langgraph.graph import END, START, StateGraph

CHECK = "You are a SQL checker. Does the query answer the question? Reply yes or no."
REWRITE = [
    ("system", f"You are a SQL rewriter. Reply with the corrected SQLite query and nothing else.\n{SCHEMA}"),
    ("user", "What is Omar's salary?\nQuery: SELECT pay FROM employees;\nProblem: no such column: pay"),
    ("assistant", "SELECT salary FROM employees WHERE name = 'Omar';"),
]


class State(TypedDict):
    question: str
    query: str
    problem: str | None


def writer(state: State):
    return {"query": llm.invoke([*PROMPT, ("user", state["question"])]).text.strip() + ";"}


def checker(state: State):
    try:
        run_query(state["query"])
    except sqlite3.Error as error:
        return {"problem": str(error)}
    verdict = llm.invoke([("system", CHECK), ("user", "{question}\nQuery: {query}".format(**state))], max_tokens=2)
    return {"problem": "the checker rejected it" if verdict.text.lower().startswith("no") else None}


def rewriter(state: State):
    request = "{question}\nQuery: {query}\nProblem: {problem}".format(**state)
    return {"query": llm.invoke([*REWRITE, ("user", request)]).text.strip() + ";"}


builder = StateGraph(State)
builder.add_sequence([writer, checker])
builder.add_node(rewriter)
builder.add_edge(START, "writer")
builder.add_conditional_edges("checker", lambda state: "rewriter" if state["problem"] else END)
team = builder.compile()

if __name__ == "__main__":
    print(" ".join(team.invoke({"question": sys.argv[1]})["query"].split()))
