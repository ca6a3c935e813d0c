#!/usr/bin/env bash
# Builds the environments in which the tests run real agents. lightning-rl is installed in none of them.
# CrewAI has its own, because it needs an older openai than the Agents SDK does.
set -euo pipefail
cd "$(dirname "$0")/.."

environment() {
    local venv=$1
    shift
    if [[ "$(cat "$venv/.installed" 2>/dev/null)" != "$*" ]]; then
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/pip" install --quiet --no-compile "$@"
        echo "$*" > "$venv/.installed"
    fi
}

environment .venv-agents \
    openai==3.76.1 anthropic==2.25.0 litellm==1.114.2 \
    langchain==1.7.1 langchain-openai==1.8.11 langgraph==1.3.6 \
    autogen-agentchat==0.7.5 'autogen-ext[openai]==0.7.5' openai-agents==0.28.0 \
    'pydantic-ai-slim[openai]==2.82.0' smolagents==1.26.0 dspy==3.5.1
environment .venv-crewai crewai==1.15.44
environment .venv-mini mini-swe-agent==2.4.6

if command -v npm > /dev/null; then
    npm install --prefix .venv-agents/node --silent --no-audit --no-fund --ignore-scripts --save-exact openai@7.79.0
    npm install --prefix .venv-coding --silent --no-audit --no-fund --save-exact \
        @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5
fi
