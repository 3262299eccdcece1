"""The routes of a server, such as `atom-jax serve HuggingFaceTB/SmolLM2-135M-Instruct`."""

import json
import sys
import urllib.request

import openai

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
model = client.models.list().data[0].id

completion = client.completions.create(model=model, prompt="Rivers flow", max_tokens=8)
print("Completion:", repr(completion.choices[0].text))

messages = [{"role": "user", "content": "Name a river."}]
chunks = client.chat.completions.create(model=model, messages=messages, max_tokens=8, stream=True)
print("Chat:", [chunk.choices[0].delta.content for chunk in chunks])

response = client.responses.create(model=model, input="Name a river.", max_output_tokens=8)
print("Response:", repr(response.output_text))


def call(path: str, **body: object) -> str:
    with urllib.request.urlopen(url + path, json.dumps(body).encode() if body else None) as reply:
        return reply.read().decode()


print(call("/v1/messages", messages=messages, max_tokens=8))  # Anthropic's format
print(call("/generate", prompt="Rivers flow", max_tokens=8))
tokens = json.loads(call("/tokenize", prompt="Rivers flow"))["tokens"]
print(call("/detokenize", tokens=tokens))
call("/health")
print(*(line for line in call("/metrics").splitlines() if line.startswith("vllm:generation")))
