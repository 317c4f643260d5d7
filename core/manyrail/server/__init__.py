"""The HTTP APIs, and batch files. Imports no torch.

`launch` and `lifecycle` start the server, and `app` lays out its routes. An endpoint in `endpoints`
admits a request, and its API parses it. `generation` validates and tokenizes it, and the frontend's
`EngineClient` runs it. The API's `ResponseBuilder` then encodes the events of `frontend.reply`.
"""
