import base64
import io
import json
import re
import struct
import zipfile
from pathlib import Path

import DracoPy
import numpy as np
import pytest
from PIL import Image

from dirl import DirlError
from dirl.rendering.mesh import READERS, read_mesh
from dirl.rendering.mesh_files import MESH_SUFFIXES
from dirl.rendering.readers.resources import Resources

# An L of area 5, which a fan from its first corner would overfill.
OUTLINE = [(3, 1, 0), (1, 1, 0), (1, 3, 0), (0, 3, 0), (0, 0, 0), (3, 0, 0)]
OUTLINE_LINES = "".join(f"{x} {y} {z}\n" for x, y, z in OUTLINE)
TRIANGLE = np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0)], np.float32)
RED, BLUE = (1, 0, 0), (0, 0, 1)
TEXTURED_OBJ = "mtllib a.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 0 1\nusemtl m\nf 1/1 2/2 3/3\n"


def make_step_tetrahedron(side, face_colours=(), prefix=".MILLI."):
    """Return the STEP text of a faceted tetrahedron, with `side` in metres times the SI `prefix`."""
    vertices, triangles = side * np.eye(4, 3, -1), [(0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3)]
    lines = []

    def add_entity(text):
        lines.append(f"#{len(lines) + 1}={text};")
        return f"#{len(lines)}"

    def add_vector(entity_type, values):
        return add_entity(f"{entity_type}('',({','.join(f'{value:.4f}' for value in values)}))")

    points, faces = [add_vector("CARTESIAN_POINT", vertex) for vertex in vertices], []
    for a, b, c in triangles:
        edge = vertices[b] - vertices[a]
        axes = [add_vector("DIRECTION", axis) for axis in (np.cross(edge, vertices[c] - vertices[a]), edge)]
        placement = add_entity(f"AXIS2_PLACEMENT_3D('',{points[a]},{axes[0]},{axes[1]})")
        plane = add_entity(f"PLANE('',{placement})")
        loop = add_entity(f"POLY_LOOP('',({points[a]},{points[b]},{points[c]}))")
        bound = add_entity(f"FACE_OUTER_BOUND('',{loop},.T.)")
        faces.append(add_entity(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add_entity(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid = add_entity(f"FACETED_BREP('',{shell})")
    unit = add_entity(f"(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT({prefix},.METRE.))")
    geometry_context = add_entity(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))REPRESENTATION_CONTEXT('',''))"
    )
    shape = add_entity(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{geometry_context})")
    for face, colour in zip(faces, face_colours, strict=False):
        rgb = add_entity(f"DRAUGHTING_PRE_DEFINED_COLOUR('{colour}')")
        fill_colour = add_entity(f"FILL_AREA_STYLE_COLOUR('',{rgb})")
        fill = add_entity(f"SURFACE_STYLE_FILL_AREA({add_entity(f"FILL_AREA_STYLE('',({fill_colour}))")})")
        usage = add_entity(f"SURFACE_STYLE_USAGE(.BOTH.,{add_entity(f"SURFACE_SIDE_STYLE('',({fill}))")})")
        item = add_entity(f"STYLED_ITEM('',({add_entity(f'PRESENTATION_STYLE_ASSIGNMENT(({usage}))')}),{face})")
        add_entity(f"MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',({item}),{geometry_context})")
    application = add_entity("APPLICATION_CONTEXT('')")
    product_context = add_entity(f"PRODUCT_CONTEXT('',{application},'')")
    product = add_entity(f"PRODUCT('p','p','',({product_context}))")
    formation = add_entity(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    definition_context = add_entity(f"PRODUCT_DEFINITION_CONTEXT('',{application},'design')")
    definition = add_entity(f"PRODUCT_DEFINITION('','',{formation},{definition_context})")
    definition_shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
    add_entity(f"SHAPE_DEFINITION_REPRESENTATION({definition_shape},{shape})")
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    return "\n".join(["ISO-10303-21;", "HEADER;", header, "ENDSEC;", "DATA;", *lines, "ENDSEC;", "END-ISO-10303-21;"])


def make_ply(format_name="ascii", face_count=2):
    """Return a red L and a blue triangle of area 3."""
    header = (
        f"ply\nformat {format_name} 1.0\nelement vertex 6\nproperty float x\nproperty float y\nproperty float z\n"
        f"element face {face_count}\nproperty list uchar int vertex_indices\n"
        "property uchar red\nproperty uchar green\nproperty uchar blue\nend_header\n"
    )
    if format_name == "ascii":
        return f"{header}{OUTLINE_LINES}6 0 1 2 3 4 5 255 0 0\n3 3 4 1 0 0 255\n"
    order = "<" if "little" in format_name else ">"
    values = *np.ravel(OUTLINE), 6, *range(6), 255, 0, 0, 3, 3, 4, 1, 0, 0, 255
    return header.encode() + struct.pack(f"{order}18fB6i3BB3i3B", *values)


def make_stl(attribute=0, header=b"solid binary", facet_count=1):
    return header.ljust(80) + struct.pack("<I12fH", facet_count, 0, 0, 1, *TRIANGLE.ravel(), attribute)


def make_dae(primitive=None, diffuse="<color>1 0 0 1</color>", tool="CAD", instance="#g"):
    """Return an L in centimetres. Its source has three more vertices, which form a hole of area 1/8."""
    inputs = '<input semantic="VERTEX" source="#v" offset="0"/><input semantic="TEXCOORD" source="#t" offset="0"/>'
    primitive = primitive or "<polylist {}<vcount>6</vcount><p>0 1 2 3 4 5</p></polylist>"
    primitive = primitive.format(f'material="s" count="1">{inputs}')
    sources = "".join(
        f'<source id="{name}"><float_array id="{name}a" count="{9 * len(axes)}">{values}</float_array>'
        f'<technique_common><accessor source="#{name}a" count="9" stride="{len(axes)}">'
        + "".join(f'<param name="{axis}" type="float"/>' for axis in axes)
        + "</accessor></technique_common></source>"
        for name, axes, values in (
            ("p", "XYZ", OUTLINE_LINES + "0.25 0.25 0 0.75 0.25 0 0.25 0.75 0"),
            ("t", "ST", "0 " * 18),
        )
    )
    return f"""<?xml version="1.0" encoding="utf-8"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><contributor><authoring_tool>{tool}</authoring_tool></contributor><unit meter="0.01" name="cm"/></asset>
<library_images><image id="i"><init_from>file:///C:/My%20Maps/red%20paint.png</init_from></image></library_images>
<library_effects><effect id="e"><profile_COMMON>
<newparam sid="surface"><surface type="2D"><init_from>i</init_from></surface></newparam>
<newparam sid="sampler"><sampler2D><source>surface</source></sampler2D></newparam>
<technique sid="c"><lambert><diffuse>{diffuse}</diffuse></lambert></technique>
</profile_COMMON></effect></library_effects>
<library_materials><material id="m"><instance_effect url="#e"/></material></library_materials>
<library_geometries><geometry id="g"><mesh>{sources}
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>{primitive}</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="scene"><node id="n"><instance_geometry url="{instance}">
<bind_material><technique_common><instance_material symbol="s" target="#m"/></technique_common></bind_material>
</instance_geometry></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#scene"/></scene></COLLADA>
"""


def make_png(colour="red"):
    Image.new("RGB", (4, 4), colour).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def make_3mf(properties="", unit="centimeter", object_id=9):
    """Return a triangle that is red by default, in a second part, as a component that is scaled by 2 along x."""
    start = (
        f'<model unit="{unit}" xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" xmlns:m="urn:m" '
        'xmlns:p="http://schemas.microsoft.com/3dmanufacturing/production/2015/06"><resources>'
    )
    vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in TRIANGLE)
    parts = {
        "_rels/.rels": '<Relationships><Relationship Target="/3D/root.model" Type="x/3dmodel"/></Relationships>',
        "3D/root.model": f'{start}<object id="1"><components><component objectid="{object_id}" p:path="/3D/b.model" '
        'transform="2 0 0 0 1 0 0 0 1 5 5 5"/></components></object></resources>'
        '<build><item objectid="1"/></build></model>',
        "3D/b.model": f'{start}<basematerials id="1"><base displaycolor="#000000"/><base displaycolor="#FF0000FF"/>'
        '</basematerials><m:colorgroup id="2"><m:color color="#0000ff"/></m:colorgroup>'
        '<m:texture2d id="3" path="/3D/t.png"/><m:texture2dgroup id="4" texid="3"><m:tex2coord u="0" v="0"/>'
        f'</m:texture2dgroup><object id="9" pid="1" pindex="1"><mesh><vertices>{vertices}</vertices>'
        f'<triangles><triangle v1="0" v2="1" v3="2" {properties}/></triangles></mesh></object></resources></model>',
        "3D/t.png": make_png("blue"),
    }
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def format_data_uri(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def make_gltf(primitive=(), node=(), extra_data=b"\1\0\0\0", **tree):
    """Return a triangle. Accessor 0 is its vertices, 1 their x and y, and 2 has vertex 1 replaced by the third."""
    sparse = {"count": 1, "indices": {"bufferView": 2, "componentType": 5121}}
    sparse["values"] = {"bufferView": 0, "byteOffset": 24}
    accessor = {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}
    defaults = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | dict(node)],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}} | dict(primitive)]}],
        "buffers": [{"uri": format_data_uri(TRIANGLE.tobytes() + extra_data)}],
        "bufferViews": [
            {"buffer": 0, "byteLength": 36},
            {"buffer": 0, "byteLength": 36, "byteStride": 12},
            {"buffer": 0, "byteOffset": 36, "byteLength": len(extra_data)},
        ],
        "accessors": [accessor, accessor | {"bufferView": 1, "type": "VEC2"}, accessor | {"sparse": sparse}],
    }
    return json.dumps(defaults | tree, indent=1)


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def load_mesh(name, content):
    """Return the mesh and its warnings."""
    resources = Resources(file := write_file(name, content))
    return read_mesh(file, resources), " ".join(resources.warnings)


def measure_areas(mesh):
    """Return the area of `mesh`, in its units, by the linear colour of each triangle or the mean of its texture."""
    areas = {}
    for surface in mesh.surfaces:
        for index, (first, second, third) in enumerate(surface.vertices.reshape(-1, 3, 3) * mesh.radius):
            colour = None if surface.colours is None else surface.colours[3 * index]
            colour = colour if surface.texture is None else surface.texture.mean(axis=(0, 1))
            key = None if colour is None else tuple(colour.round(2).tolist())
            areas[key] = areas.get(key, 0) + np.linalg.norm(np.cross(second - first, third - first)) / 2
    return areas


OBJ = "".join(f"v {x}.0 {y} {z}\n" for x, y, z in OUTLINE) + "f 1 2 3 4 5 6\n"
OFF = f"OFF\n6 2 0\n{OUTLINE_LINES}6 0 1 2 3 4 5 255 0 0\n3 3 4 1\n"
STL = "solid vertex\nfacet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 1.0 0 0\nvertex 0 1 0\nendloop\nendfacet\n"
STL += "endsolid vertex\n"
STEP = make_step_tetrahedron(2, ["red", "blue", "blue"])
TEXT_FILES = [
    ("a.obj", OBJ, {None: 5}),
    ("a.off", OFF, {RED: 5, None: 1.5}),
    ("a.ply", make_ply(), {RED: 5, BLUE: 1.5}),
    ("a.stl", STL, {None: 0.5}),
    ("a.dae", make_dae(), {RED: 500}),
    ("a.gltf", make_gltf(), {None: 500_000}),
    ("a.step", STEP, {RED: 2, BLUE: 4, None: 12**0.5}),
]
COLOUR_ATTRIBUTES = {"attributes": {"POSITION": 0, "COLOR_0": 2}}
HOLE = "<polygons {}<ph><p>0 1 2 3 4 5</p><h>6 7 8</h></ph></polygons>"
INSTANCING = {"extensions": {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 0}}}}
DRACO = {"extensions": {"KHR_draco_mesh_compression": {"bufferView": 2, "attributes": {"POSITION": 0}}}}
MORPH_TARGETS = {"targets": [{"POSITION": 0}]}
VALID_FILES = [
    ("a.obj", OBJ.replace("1.0", "1,0").replace("3 4 5", "3 \\\n 4 5").replace("\nf", " # c\n  f"), {None: 5}),
    ("a.obj", (OBJ.replace("1 2 3 4 5 6", "-6 -5 -4 -3 -2 -1") + "v 9 9 9\nl 1 7\n"), {None: 5}),
    ("a.obj", "v 0 0 0 255 0 0\nv 1 0 0 255 0 0\nv 0 1 0 255 0 0\nf 1//1 2//1 3//1", {RED: 0.5}),
    ("a.off", OFF.replace("OFF\n", "OFF"), {RED: 5, None: 1.5}),
    ("a.off", "COFF\n3 1 0\n0 0 0 0 0 1.0 1\n1 0 0 0 0 1.0 1\n0 1 0 0 0 1.0 1\n3 0 1 2", {BLUE: 0.5}),
    ("a.ply", make_ply("binary_little_endian"), {RED: 5, BLUE: 1.5}),
    ("a.ply", make_ply("binary_big_endian") + b"\n", {RED: 5, BLUE: 1.5}),
    ("a.ply", make_ply().replace("property uchar", "property float").replace("255", "1.0"), {RED: 5, BLUE: 1.5}),
    ("a.stl", (STL * 2).upper(), {None: 1}),
    ("a.stl", make_stl(facet_count=0), {None: 0.5}),
    ("a.stl", make_stl() + b"\0\0", {None: 0.5}),
    ("a.stl", make_stl(0x8000 + 31), {BLUE: 0.5}),
    ("a.stl", make_stl(31, b"COLOR=\0\0\xff\xff"), {RED: 0.5}),
    ("a.stl", make_stl(0x8000, b"COLOR=\0\0\xff\xff"), {BLUE: 0.5}),
    ("a.dae", make_dae(HOLE).replace("0.25", "0,25").replace("0.01", "0,01"), {RED: 487.5}),
    ("a.dae", make_dae(diffuse="<color>0.6 0 0 1</color>"), {(0.32, 0, 0): 500}),
    ("a.dae", make_dae(diffuse="<color>0.6 0 0 1</color>", tool="Blender 4"), {(0.6, 0, 0): 500}),
    ("a.3mf", make_3mf(), {RED: 100}),
    ("a.3mf", make_3mf('pid="2" p1="0"', "inch"), {BLUE: 25.4**2}),
    ("a.3mf", make_3mf('pid="4" p1="0"'), {BLUE: 100}),
    ("a.gltf", make_gltf(node=INSTANCING | {"scale": [2, 1, 1]}), {None: 3_000_000}),
    ("a.gltf", make_gltf(MORPH_TARGETS, {"weights": [1]}), {None: 2_000_000}),
    ("a.gltf", make_gltf({"mode": 5, "material": 0}, {"camera": 0}, materials=[{}]), {(1, 1, 1): 500_000}),
    ("a.gltf", make_gltf(DRACO, extra_data=DracoPy.encode(2 * TRIANGLE, np.array([[0, 1, 2]]))), {None: 2_000_000}),
    ("a.stp", make_step_tetrahedron(0.2, prefix=".CENTI."), {None: 6 + 12**0.5}),
]


def test_every_mesh_suffix_has_a_reader():
    assert set(READERS) == set(MESH_SUFFIXES)


@pytest.mark.parametrize(("name", "text", "expected_areas"), TEXT_FILES, ids=[name for name, *_ in TEXT_FILES])
def test_text_is_read_as_other_systems_save_it(name, text, expected_areas):
    contents = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")]
    contents += [text.replace("\n", ending) for ending in ("\r\n", "\r", " \n\n")]
    for content in [*contents, text.replace(" ", "\t"), text.strip()]:
        mesh, warnings = load_mesh(name, content)
        assert (measure_areas(mesh), warnings) == (pytest.approx(expected_areas, rel=1e-3), "")


@pytest.mark.parametrize(("name", "content", "expected_areas"), VALID_FILES, ids=[name for name, *_ in VALID_FILES])
def test_geometry_colour_and_unit_follow_the_specification(name, content, expected_areas):
    mesh, warnings = load_mesh(name, content)
    assert (measure_areas(mesh), warnings) == (pytest.approx(expected_areas, rel=1e-3), "")


EXTERNAL_ASSEMBLY = STEP.partition("DATA;")[0] + "DATA;#1=DOCUMENT_FILE('nut.stp','',$,#1,'',$);ENDSEC;"
INVALID_FILES = [
    ("a.stl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.step", "<!DOCTYPE html><html>", "web page"),
    ("a.stl", STL + STL[:70], "truncated"),
    ("a.stl", STL.replace("vertex 0 1 0\n", ""), "three vertices"),
    ("a.stl", make_stl(facet_count=2), "1 of the 2 triangles"),
    ("a.obj", OBJ + "f 1 2", "truncated"),
    ("a.obj", OBJ + "f 1 2 7\n", "not among its 6"),
    ("a.obj", OBJ + "f 0 1 2\n", "not among its 6"),
    ("a.obj", OBJ + "\0" * 9, "NUL bytes"),
    ("a.obj", OBJ + "surf 0 1 0 1 1 2 3 4\n", "NURBS"),
    ("a.off", OFF.removesuffix("3 3 4 1\n"), "truncated"),
    ("a.ply", make_ply(face_count=3), "truncated.*3 'face'"),
    ("a.ply", make_ply(face_count=1), "more data"),
    ("a.ply", make_ply("binary_little_endian")[:-4], "truncated"),
    ("a.ply", make_ply(face_count=0).partition("6 0 1")[0], "point cloud"),
    ("a.dae", make_dae()[:-40], "truncated"),
    ("a.dae", make_dae(instance="other.dae#g"), "external references.*other.dae"),
    ("a.dae", make_dae(instance="#absent"), "absent"),
    ("a.3mf", make_3mf()[:-40], "truncated"),
    ("a.3mf", make_3mf(object_id=8), "resource 8"),
    ("a.gltf", make_gltf(buffers=[{"uri": "a.bin"}]), "a.bin, which is missing"),
    ("a.gltf", make_gltf(extensionsRequired=["EXT_meshopt_compression"]), "EXT_meshopt_compression"),
    ("a.gltf", make_gltf(DRACO), "Draco"),
    ("a.gltf", make_gltf(node={"children": [0]}), "cyclic"),
    ("a.step", STEP[:-200], "truncated"),
    ("a.step", re.sub(r"#\d+=FACE_SURFACE.*\n", "", STEP, count=1), r"refers to #\d+, which is missing"),
    ("a.step", STEP.replace("POLY_LOOP('',(", "POLY_LOOP('',", 1), "malformed"),
    ("a.step", EXTERNAL_ASSEMBLY + "END-ISO-10303-21;", "external references.*nut.stp"),
]


@pytest.mark.parametrize(("name", "content", "cause"), INVALID_FILES, ids=[cause for *_, cause in INVALID_FILES])
def test_unreadable_file_is_named_with_its_cause(name, content, cause, monkeypatch):
    monkeypatch.setattr("dirl.rendering.readers.model.MAX_INSTANCES", 100)
    with pytest.raises(DirlError, match=f"{name} .*{cause}"):
        load_mesh(name, content)


def test_crash_of_open_cascade_is_reported(monkeypatch):
    monkeypatch.setattr("dirl.rendering.readers.step.CONVERSION_SCRIPT", "import os; os._exit(139)")
    with pytest.raises(DirlError, match=r"a\.step stopped Open CASCADE \(exit code 139\)"):
        load_mesh("a.step", STEP)


def test_dae_geometry_with_a_missing_material_is_drawn_with_a_warning():
    mesh, warnings = load_mesh("a.dae", make_dae().replace('target="#m"', 'target="#absent"'))
    assert measure_areas(mesh) == pytest.approx({None: 500})
    assert "material 'absent'" in warnings


def test_step_solid_with_a_face_that_is_not_tessellated_has_a_warning():
    text = re.sub(r"(CLOSED_SHELL\('',\()#\d+,", r"\1", make_step_tetrahedron(2))
    assert "drawn with holes" in load_mesh("a.step", text)[1]


@pytest.mark.parametrize(
    ("texture_path", "argument"),
    [
        ("meshes/maps/red paint.png", b"-bm 1 -clamp on Maps\\Red Paint.PNG"),
        ("meshes/1.png", b"-s 1 1 1.png # comment"),
        ("meshes/red.png", b'"C:\\Users\\me\\red.png"'),
        ("meshes/gr\xfcn.png", b"gr\xfcn.png"),
        ("materials/textures/red.png", b"red.png"),
        ("skins/red.png", b"package://robot/skins/red.png"),
    ],
)
def test_obj_texture_is_found(texture_path, argument):
    write_file(f"model/{texture_path}", make_png())
    write_file("model/meshes/a.mtl", b"\xef\xbb\xbfnewmtl m\r\tKd 0 0 0\r\tmap_Kd " + argument)
    mesh, warnings = load_mesh("model/meshes/a.obj", TEXTURED_OBJ)
    assert (measure_areas(mesh), warnings) == (pytest.approx({RED: 0.5}), "")


def test_obj_texture_has_its_tint_scale_and_offset_from_a_second_library():
    write_file("white.png", make_png("white"))
    write_file("b.mtl", "newmtl other\n")
    write_file("c.mtl", "newmtl m\nKd 0 0 1\nmap_Kd -s 2 3 -o 0.5 white.png")
    mesh, _ = load_mesh("a.obj", TEXTURED_OBJ.replace("a.mtl", "b.mtl c.mtl"))
    assert list(measure_areas(mesh)) == [BLUE]
    assert mesh.surfaces[0].uv.tolist() == [[0.5, 1], [2.5, 1], [0.5, -2]]


@pytest.mark.parametrize(
    ("library", "warning"),
    [
        (None, "a.mtl is missing"),
        ("newmtl other", "material 'm'"),
        ("newmtl m\nmap_Kd absent.png", "absent.png, which is missing"),
        ("newmtl m\nmap_Kd a.obj", "a.obj, which is damaged"),
        ("newmtl m\nd 0.5", "drawn opaque"),
    ],
)
def test_obj_material_that_is_not_drawn_has_a_warning(library, warning):
    if library:
        write_file("a.mtl", library)
    assert warning in load_mesh("a.obj", TEXTURED_OBJ)[1]


def test_dae_and_ply_textures_are_used_or_named():
    ply = make_ply().replace("element vertex", "comment TextureFile red paint.png\nelement vertex")
    ply = ply.replace("end_header", "property list uchar float texcoord\nend_header")
    ply = ply.replace("255 0 0\n", f"255 0 0 12{' 0' * 12}\n").replace("0 0 255\n", f"0 0 255 6{' 0' * 6}\n")
    files = {"a.dae": make_dae(diffuse='<texture texture="sampler" texcoord="UV"/>'), "a.ply": ply}
    assert all("paint.png, which is missing" in load_mesh(*file)[1] for file in files.items())
    write_file("red paint.png", make_png())
    assert all(list(measure_areas(load_mesh(*file)[0])) == [RED] for file in files.items())


def test_gltf_vertex_colours_are_sparse_and_multiply_the_factor_linearly():
    materials = [{"pbrMetallicRoughness": {"baseColorFactor": [0.2, 0.2, 0.2, 1]}}]
    mesh, _ = load_mesh("a.gltf", make_gltf(COLOUR_ATTRIBUTES | {"material": 0}, materials=materials))
    assert mesh.surfaces[0].colours == pytest.approx(0.2 * TRIANGLE[[0, 2, 2]])


def test_gltf_texture_has_its_coordinate_set_transform_and_wrap_mode():
    write_file("red paint.png", make_png())
    transform = {"scale": [2, 2], "rotation": np.pi / 2, "offset": [0, 1]}
    texture_info = {"index": 0, "texCoord": 1, "extensions": {"KHR_texture_transform": transform}}
    text = make_gltf(
        {"attributes": {"POSITION": 0, "TEXCOORD_1": 1}, "material": 0},
        materials=[{"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": texture_info}}}],
        textures=[{"sampler": 0, "extensions": {"EXT_texture_webp": {"source": 0}}}],
        samplers=[{"wrapS": 33648, "wrapT": 33648}],
        images=[{"uri": "red%20paint.png"}],
    )
    mesh, warnings = load_mesh("a.gltf", text)
    assert (list(measure_areas(mesh)), mesh.surfaces[0].wrap_mode, warnings) == ([RED], "mirror", "")
    assert mesh.surfaces[0].uv == pytest.approx(np.array([[0, 1], [0, -1], [2, 1]]))
