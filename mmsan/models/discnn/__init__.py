"""DisCNN (arXiv 2603.28050). Table, figure and step numbers are those of that paper.

The network maps a 96x96 patch to a 16-dimensional output. The output's L2 norm is the score.
"""

from mmsan.models.discnn import clustering, family, hooks, metric, pseudo_box_hook, screening
from mmsan.models.discnn.data import framed_patches, one_class, patches
from mmsan.models.discnn.detector import DisCNNDetector
