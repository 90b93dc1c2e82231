import keras
import tf_keras

from tests.support import scenarios
from tests.support.contract import Contract
from tests.tensorflow.training import TapeAdapter, TapeContract


class TestFunction(TapeContract, scenarios.Accumulation):
    keras = keras


class _Numbers(TapeAdapter):
    """What of the contract depends on how a step is seen."""

    nan_sample_delays = Contract.nan_sample_delays

    test_values = Contract.test_every_tensor_has_its_true_values
    test_scalars = Contract.test_scalars_have_their_true_values
    test_unchanged = Contract.test_training_is_unchanged_bit_for_bit
    test_layers = Contract.test_layers_are_described_in_forward_order
    test_resume = Contract.test_a_resume_overlaps_under_no_reader
    test_on_finding = Contract.test_what_on_finding_raises_stops_the_run
    test_nan = Contract.test_a_nan_loss_between_samples_sets_off_one_sample


class TestEager(_Numbers, scenarios.Accumulation):
    keras, mode = keras, "eager"


class TestXla(_Numbers, scenarios.Accumulation):
    keras, mode = keras, "xla"


class TestKeras2(_Numbers):
    keras = tf_keras
