<!-- A four-legged robot of 12 kg, with three position-controlled joints in each leg. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast" iterations="4" ls_iterations="6"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4"/>
  </visual>

  <default>
    <!-- Only the feet collide, and only with the floor. -->
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
    <joint axis="0 1 0" damping="0.5" armature="0.02"/>
    <position kp="40" kv="0.5" forcerange="-25 25"/>
    <default class="hip">
      <joint axis="1 0 0"/>
      <geom type="sphere" size="0.04" mass="0.6"/>
    </default>
    <default class="thigh">
      <geom fromto="0 0 0 0 0 -0.2" size="0.022" mass="0.8"/>
    </default>
    <default class="shin">
      <geom fromto="0 0 0 0 0 -0.2" size="0.013" mass="0.15"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.2" size="0.022" mass="0.05" conaffinity="1" priority="1"/>
    </default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.6 0.75 0.9" rgb2="1 1 1" width="64" height="64"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.8" rgb2="0.6 0.62 0.65" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>

  <worldbody>
    <light directional="true" dir="0.3 0.3 -1" diffuse="0.4 0.4 0.4" castshadow="false"/>
    <geom type="plane" size="0 0 1" material="tiles" rgba="1 1 1 1" contype="1"/>
    <body name="trunk" pos="0 0 0.31">
      <freejoint/>
      <camera name="side" mode="trackcom" pos="0 -1.3 0.5" xyaxes="1 0 0 0 0.4 1"/>
      <site name="imu"/>
      <geom type="box" size="0.19 0.07 0.045" mass="5.6" rgba="0.9 0.5 0.1 1"/>
      <geom type="sphere" pos="0.21 0 0.02" size="0.04" mass="0"/>
      <body pos="0.18 0.12 0">
        <joint name="FL_hip" class="hip"/>
        <geom class="hip"/>
        <body>
          <joint name="FL_thigh"/>
          <geom class="thigh"/>
          <body pos="0 0 -0.2">
            <joint name="FL_knee"/>
            <geom class="shin"/>
            <geom name="FL" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="0.18 -0.12 0">
        <joint name="FR_hip" class="hip"/>
        <geom class="hip"/>
        <body>
          <joint name="FR_thigh"/>
          <geom class="thigh"/>
          <body pos="0 0 -0.2">
            <joint name="FR_knee"/>
            <geom class="shin"/>
            <geom name="FR" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.18 0.12 0">
        <joint name="RL_hip" class="hip"/>
        <geom class="hip"/>
        <body>
          <joint name="RL_thigh"/>
          <geom class="thigh"/>
          <body pos="0 0 -0.2">
            <joint name="RL_knee"/>
            <geom class="shin"/>
            <geom name="RL" class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.18 -0.12 0">
        <joint name="RR_hip" class="hip"/>
        <geom class="hip"/>
        <body>
          <joint name="RR_thigh"/>
          <geom class="thigh"/>
          <body pos="0 0 -0.2">
            <joint name="RR_knee"/>
            <geom class="shin"/>
            <geom name="RR" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="FL_hip"/>
    <position joint="FL_thigh"/>
    <position joint="FL_knee"/>
    <position joint="FR_hip"/>
    <position joint="FR_thigh"/>
    <position joint="FR_knee"/>
    <position joint="RL_hip"/>
    <position joint="RL_thigh"/>
    <position joint="RL_knee"/>
    <position joint="RR_hip"/>
    <position joint="RR_thigh"/>
    <position joint="RR_knee"/>
  </actuator>

  <keyframe>
    <key name="stand" qpos="0 0 0.31 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
