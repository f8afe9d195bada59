import pytest


@pytest.fixture
async def new_reader():
    from tests.prompts.vision import Reader, tiled_files

    made = []

    def make(files=None, model=None, **settings):
        made.append(Reader(files or tiled_files(), model, **settings))
        return made[-1]

    yield make
    for reader in made:
        await reader.loader.close()
