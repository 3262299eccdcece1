"""OpenAI's Responses API and Anthropic's Messages API, as translations of chat.

A request becomes a chat request (`request`). The reply is cut into blocks (`blocks`), which each
API spells as its own events. `routes` joins the two.
"""
