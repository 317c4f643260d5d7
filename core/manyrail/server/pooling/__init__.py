"""The routes of pooling models: embeddings, reranking, scores and classes."""
