from ._adapters.open_env import OpenEnvAgent as OpenEnvAgent
from ._adapters.verifiers_env import VerifiersEnv as VerifiersEnv
from ._serving import ModelServer as ModelServer
from ._vllm import VLLMSampler as VLLMSampler
