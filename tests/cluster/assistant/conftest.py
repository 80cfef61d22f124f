import json
from dataclasses import dataclass

import pytest
import tokenizers

from samebits.cluster.assistant.formats import CALL_FORMATS, REASONING_PARSERS
from samebits.cluster.assistant.reader import TurnReader
from samebits.cluster.assistant.tools import tool_use
from samebits.cluster.assistant.turn import turn_after

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "more": {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "string"}}}},
        "zip": {"type": "string"},
    },
    "required": ["code"],
}
TOOLS = [{"function": {"name": "f", "parameters": PARAMETERS}}, {"function": {"name": "g-2"}}]
CODE = ' if (a < b) {\n  "é\\"[0]\n'
ARGUMENTS = {"code": CODE, "count": 3, "more": {"a": ["x"]}, "zip": "10"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
KEYWORDS = f'code={json.dumps(CODE, ensure_ascii=False)}, count=3, more={{"a": ["x"]}}, zip="10"'
VALUES = {"code": CODE, "count": "3", "more": '{"a": ["x"]}', "zip": "10"}
GLM = [f"<arg_key>{key}</arg_key>\0<arg_value>{value}</arg_value>\0" for key, value in VALUES.items()]
GLM = f"<tool_call>f\0{''.join(GLM)}</tool_call>\0<tool_call>g-2\0</tool_call>"
QWEN = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in VALUES.items())
QWEN = f"<tool_call>\n<function=f>\n{QWEN}</function>\n</tool_call>\n"
QWEN += "<tool_call>\n<function=g-2>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@dataclass(frozen=True)
class Sample:
    """A turn as a family writes it: it thinks "Hm.", and then calls f and, if it can, g-2."""

    parser: str
    reasoning_parser: str
    thought: str
    written: str
    prompt: str = ""

    tools = TOOLS

    @property
    def text(self):
        return self.thought + self.written

    @property
    def calls(self):
        return [("f", JSON), ("g-2", "{}")][: 1 if self.parser == "openai" else 2]

    def turn(self, choice="auto", parallel=True, tools=TOOLS):
        calls = tool_use(tools, choice, parallel, self.parser)
        return turn_after(self.prompt, calls, self.reasoning_parser, self.parser)


SAMPLES = {
    "qwen3.5": Sample("qwen3_coder", "qwen3", "Hm.\n</think>\n\n", QWEN, "<think>\n"),
    "glm-4.5": Sample("glm45", "glm45", "\n<think>Hm.</think>\n", GLM.replace("\0", "\n")),
    "glm-4.7": Sample("glm47", "glm47", "Hm.</think>", GLM.replace("\0", ""), "<think>"),
    "gemma-4": Sample(
        "gemma4",
        "gemma4",
        "<|channel>thought\nHm.\n<channel|>",
        f'<|tool_call>call:f{{code:<|"|>{CODE}<|"|>,count:3,more:{{a:[<|"|>x<|"|>]}},zip:<|"|>10<|"|>}}'
        "<tool_call|><|tool_call>call:g-2{}<tool_call|>",
    ),
    "gemma-3": Sample("pythonic", "qwen3", "<think>Hm.</think>", f"[f({KEYWORDS}), g-2()]"),
    "olmo-3": Sample(
        "olmo3", "olmo3", "Hm.</think>", f"<function_calls>f({KEYWORDS})\ng-2()</function_calls>", "<think>"
    ),
    "kimi-k2": Sample(
        "kimi_k2",
        "kimi_k2",
        "<think>Hm.</think>",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:4<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.g-2:5<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "ministral-3": Sample(
        "mistral", "mistral", "[THINK]Hm.[/THINK]", f"[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g-2[ARGS]{{}}"
    ),
    "mistral-small-3.2": Sample(
        "mistral",
        "mistral",
        "[THINK]Hm.[/THINK]",
        f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4E[ARGS]{JSON}[TOOL_CALLS]g-2[CALL_ID]123456789[ARGS]{{}}",
    ),
    "mistral-7b": Sample(
        "mistral",
        "mistral",
        "[THINK]Hm.[/THINK]",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}, "id": "a1b2c3d4E"}}, '
        '{"name": "g-2", "arguments": {}}]',
    ),
    "granite": Sample(
        "granite4",
        "granite",
        "Here is my thought process:\nHm.\nHere's my response:\n",
        f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g-2", "arguments": {}}\n</tool_call>',
    ),
    "gpt-oss": Sample(
        "openai",
        "openai_gptoss",
        ANALYSIS,
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
    ),
    "gpt-oss's template": Sample(
        "openai", "openai_gptoss", ANALYSIS, f" to=functions.f<|channel|>commentary json<|message|>{JSON}"
    ),
}


@pytest.fixture(scope="session", params=SAMPLES)
def sample(request):
    return SAMPLES[request.param]


@pytest.fixture(scope="session")
def read():
    def read(turn, text, size=None):
        """Reasoning, content and calls, from pieces of `size` characters."""
        pieces = [text[start : start + size] for start in range(0, len(text), size)] if size else [text]
        reader, reasoning, content, calls = TurnReader(turn), "", "", {}
        for index, piece in enumerate(pieces, 1):
            thought, said, parts = reader.add(piece, index == len(pieces))
            reasoning, content = reasoning + thought, content + said
            for part in parts:
                calls.setdefault(part.index, [part.name, ""])[1] += part.arguments
        return reasoning, content, list(map(tuple, calls.values()))

    return read


@pytest.fixture(scope="session")
def byte_tokenizer():
    def build(markers):
        """A token for each byte, and a special one for each marker. Token 2 ends an answer."""
        words = ["<unused0>", "<unused1>", "<eos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens([*words[:3], *markers])
        return tokenizer

    return build


@pytest.fixture(scope="session")
def marker_tokens():
    """The markers that some family has a token for."""
    markers = {marker for form in CALL_FORMATS.values() for marker in form.markers}
    markers |= {marker for form in REASONING_PARSERS.values() for marker in form.markers("maybe")}
    spelled = ("</function>", "</parameter>")
    return sorted(each for each in markers if each[0] + each[-1] in ("<>", "[]") and each not in spelled)
