"""A FastAPI service under uvicorn, with a supervised asyncpg pool."""
