def encode_chat(codec, *chat):
    """Takes the arguments of `render_chat`."""
    return codec.control_tokens.encode(codec.render_chat(*chat).text)
