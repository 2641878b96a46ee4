from ._collector import Collector as Collector
from ._collector import EpisodeCollector as EpisodeCollector
from ._evaluate import evaluate as evaluate
from ._learner import OnPolicyLearner as OnPolicyLearner
from ._loop import train as train
from ._optimizer import Adam as Adam
