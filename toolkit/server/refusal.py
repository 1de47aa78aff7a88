"""An error reply, in OpenAI's shape."""


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unsupported(param: str, message: str | None = None) -> Refusal:
    return Refusal(400, message or f"The parameter {param} is not supported.", param, "unsupported_parameter")
