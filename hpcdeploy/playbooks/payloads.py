"""The tasks that send a command's scripts, packages and images to a host."""

from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.playbooks.scripts import Task, script_task
from hpcdeploy.state.resources import Payload


def payload_tasks(files: RoleFiles, role: str, label: str, payload: Payload) -> list[Task]:
    programs = {
        name: program
        for name, body in payload.files
        if (program := files.program(f"{label}-{name}", body))
    }
    sources = [
        {"name": name, "source": files.add(f"{label}-{name}.txt", body)}
        for name, body in payload.files
        if name not in programs
    ]
    packages = [
        {"name": download.name, "source": download.cache_name} for download in payload.downloads
    ]
    images = [
        {"name": f"{image.version}.sif", "source": image.cache_name} for image in payload.images
    ]

    def send(name: str, folder: str, items: list[dict[str, str]]) -> Task:
        arguments = {
            "src": folder + "{{ item.source }}",
            "dest": payload.folder + "/{{ item.name }}",
            "mode": "0644",
        }
        loop = {"diff": False, "loop": items, "loop_control": {"label": "{{ item.name }}"}}
        return {"name": name, "ansible.builtin.copy": arguments, **loop}

    folder = {"path": payload.folder, "state": "directory", "mode": "0755"}
    tasks: list[Task] = [{"name": f"Make room to {label}", "ansible.builtin.file": folder}]
    for name, program in programs.items():
        copy = {"content": program, "dest": f"{payload.folder}/{name}", "mode": "0644"}
        tasks.append(
            {"name": f"Send {name} to {label}", "ansible.builtin.copy": copy, "diff": False}
        )
    if sources:
        tasks.append(send(f"Send the scripts to {label}", "", sources))
    if packages:
        task = send(f"Send the packages to {label}", "{{ hpcdeploy_packages }}/", packages)
        if payload.spares:
            there, every = f"{role}_there", f"{role}_packages"
            look = script_task(
                files, f"See what is there to {label}", f"{label}.there", payload.spares
            )
            tasks.append(look | {"register": there, "changed_when": False})
            lacking = f"rejectattr('name', 'in', {there}.stdout_lines | default([]))"
            task |= {"vars": {every: packages}, "loop": f"{{{{ {every} | {lacking} }}}}"}
        tasks.append(task)
    if images:
        tasks.append(send(f"Send the image to {label}", "{{ hpcdeploy_images }}/", images))
    return tasks
