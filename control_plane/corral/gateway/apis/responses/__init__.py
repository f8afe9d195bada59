"""OpenAI's Responses API. A worker that does not serve it gets a chat. Conversations are stored by Corral."""
