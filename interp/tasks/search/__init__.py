"""Graph search, after Saparov et al., "Transformers Struggle to Learn to Search" (2025).

Start with `question`, and `layout` for its tokens. `task` is what the generic tools see: it draws
questions with `shapes` and `generator`, answers them with `oracle`, and changes them with `edits`.
`files` reads a user's own, as `token_text` or as one of the `edge_lists`.
"""
