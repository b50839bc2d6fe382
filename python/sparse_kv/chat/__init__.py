"""Chat: conversations to tokens through the model's template, and generated text back to messages."""
