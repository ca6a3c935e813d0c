"""A plugin that vLLM runs, and we never import. It lets GLM write the tool calls that nobody asked to have forced.

By default vLLM holds each to the grammar of GLM-4.7. GLM-4.5 writes them otherwise, and a masked token is no fair draw.
"""

from vllm.tool_parsers import ToolParserManager

ToolParserManager.get_tool_parser("glm45").default_tool_strict_level = None
