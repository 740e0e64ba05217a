"""Print eight short conversations as JSON lines, for the projects that fine-tune."""

import json

for number in range(8):
    turns = {"user": f"What is {number} squared?", "assistant": f"{number} squared is {number**2}."}
    print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}))
