"""Synthetic dialogue over a movie's audio. The tuning set and the held-out set share no line."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from pipeline.media.audio import SAMPLE_RATE, read_downmixes

LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
JOHN = "en/en_US/john/medium/en_US-john-medium"
CORI = "en/en_GB/cori/high/en_GB-cori-high"
SNR_DECIBELS = 12
TUNING_LINES = """We should have left before the storm reached the valley.
Nobody told me that the bridge was closed.
Could you hold the ladder while I fix the light?
My sister keeps her letters in a wooden box.
I never wanted the money, and you know it.
The train leaves early, so do not be late.
Why did you hide the map under the floor?
There is something moving behind that curtain.
He promised to call when the ship came in.
Put the kettle on and tell me everything.
They found his coat beside the river.
This house has been empty since the war ended.
Are you sure that the door was locked?
I can hear the dogs barking in the forest.
She walked out without saying a word.
Give me one good reason to trust you.
The doctor says that he needs more sleep.
We are running out of water and time.
Look at the photograph again, and take your time.
Somebody has been reading my diary.
If the engine fails, we will have to swim.
Your father would have been proud of you.
What happened to the window in the kitchen?
The police are waiting at the top of the hill.
I bought these flowers at the market this morning.
Keep your voice down or you will wake the baby.
It was the coldest winter that anyone could remember.
Where were you when the lights went out?
The captain wants everyone on deck at once.
Let us go home before it starts to rain.""".splitlines()
HELD_OUT_LINES = """The ferry was already leaving when we reached the dock.
Do you remember where we parked the truck?
I told the judge everything that I saw.
Her brother works nights at the hospital.
Stay here until I come back for you.
Nothing grows in this field any more.
Who gave you permission to open that drawer?
The roof will not survive another summer.
We could sell the piano and pay the rent.
He never learned how to ride a horse.
Turn left after the church and keep going.
I thought you were still living in the city.
That is the strangest thing I have ever heard.
Please sit down.
The children were playing near the old mill.
How long have you known about the accident?
Bring me a clean towel and some hot soup.
She sold her ring to buy the tickets.
If anyone asks, we were never here.
The guards change every morning at sunrise.
I am sorry that I missed your wedding.
Wait for me.
There are wolves on the other side of the mountain.
You should have answered the telephone.
My grandmother taught me this song when I was small.
Is there another way out of this building?
The lawyer left a message on your desk.
We lost the signal just after midnight.
Take off your boots before you come inside.
Everyone in the village knows his name.""".splitlines()


@dataclass(frozen=True)
class SpeechSet:
    lines: Sequence[str]
    voices: Sequence[str]  # they alternate
    seed: int


SPEECH_SETS = {
    "tuning": SpeechSet(TUNING_LINES, (LJSPEECH, JOHN), seed=0),
    "held-out": SpeechSet(HELD_OUT_LINES, (CORI, JOHN, LJSPEECH), seed=1),
}


def synthesize_dialogue(speech_set: SpeechSet, background_path: Path) -> tuple[np.ndarray, list[float]]:
    """Return the samples of `speech_set` over the audio of `background_path`, and each line's start in seconds."""
    from piper_tts import PiperVoice, SynthesisConfig

    voices = []
    for name in speech_set.voices:
        hf_hub_download("rhasspy/piper-voices", f"{name}.onnx.json")
        voices.append(PiperVoice.load(hf_hub_download("rhasspy/piper-voices", f"{name}.onnx")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # piper's noise cannot be seeded
    generator = random.Random(speech_set.seed)
    parts: list[np.ndarray] = []
    start_times = []
    for index, line in enumerate(speech_set.lines):
        voice = voices[index % len(voices)]
        samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(line, config)])
        parts.append(np.zeros(int(SAMPLE_RATE * generator.uniform(0.5, 4))))
        start_times.append(sum(map(len, parts)) / SAMPLE_RATE)
        parts.append(resample_poly(samples, SAMPLE_RATE, voice.config.sample_rate))
    speech_level = np.concatenate(parts[1::2]).std()
    speech = np.concatenate([*parts, np.zeros(SAMPLE_RATE)])
    background = np.concatenate(list(read_downmixes(background_path, None)))[:, 0].sum(axis=1)
    background = np.resize(background, len(speech))
    gain = speech_level / background.std() / 10 ** (SNR_DECIBELS / 20)
    return ((speech + gain * background) / 2).astype(np.float32), start_times
