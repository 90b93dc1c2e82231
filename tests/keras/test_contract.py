import keras

from tests.keras import harness


class TestContract(harness.KerasContract):
    keras = keras
