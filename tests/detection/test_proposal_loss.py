import torch
from torchvision.ops import generalized_box_iou_loss

from dirl.detection.annotations import EMPTY, IGNORED, Annotations
from dirl.detection.boxes import make_boxes, make_cell_centres
from dirl.detection.loss import LossSettings, compute_proposal_losses
from dirl.detection.proposals import DenseOutputs

IS_EXACT = torch.tensor([True])
CENTRES = 64 * make_cell_centres((16, 16), torch.device("cpu")).flatten(0, 1)
BOXES = torch.tensor([[[4.0, 4, 24, 24], [36, 36, 56, 56]]])


def compute_class_gradients(labels):
    logits = torch.zeros(1, 256, 2, requires_grad=True)
    outputs = DenseOutputs(logits, BOXES[:, :1].expand(1, 256, 4), CENTRES)
    compute_proposal_losses(outputs, Annotations(BOXES, torch.tensor([labels])), IS_EXACT, LossSettings())[0].backward()
    return logits.grad.view(16, 16, 2)


def test_a_part_raises_its_class_and_an_ignored_box_has_no_loss():
    gradients = compute_class_gradients([1, IGNORED])
    assert gradients[3, 3].sign().tolist() == [1, -1]
    assert not gradients[10:13, 10:13].any()
    assert (gradients[0, 15] > 0).all()
    for label in (EMPTY, 2):
        assert (compute_class_gradients([1, label])[11, 11] > 0).all()


def test_the_box_loss_equals_torchvisions_giou_loss():
    predicted = make_boxes(torch.tensor([18.0, 11]), torch.tensor([30.0, 12]))
    outputs = DenseOutputs(torch.zeros(1, 256, 2), predicted.expand(1, 256, 4), CENTRES)
    _, loss = compute_proposal_losses(outputs, Annotations(BOXES, torch.tensor([[0, EMPTY]])), IS_EXACT, LossSettings())
    torch.testing.assert_close(loss, generalized_box_iou_loss(predicted, BOXES[0, 0]))
    assert (
        compute_proposal_losses(outputs, Annotations(BOXES, torch.tensor([[0, 1]])), ~IS_EXACT, LossSettings())[1] == 0
    )
