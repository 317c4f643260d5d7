"""How a model writes its tool calls."""


class ToolParser:
    pass
